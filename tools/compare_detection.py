"""Runs the detection operators here and in the original Caffe2, on random shapes and arguments.

python tools/compare_detection.py "$(benchmarks/environment reference)"
"""

from __future__ import annotations

import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from caffe2.python import core, workspace

CASES = 300
rng = np.random.RandomState(0)
# An operator's inputs, the number of its outputs, and its arguments.
Case = tuple[list[Any], int, dict[str, Any]]


def pick(*choices: Any) -> Any:
    return choices[rng.randint(len(choices))]


def boxes(*count: int, rotated: bool = False, images: int = 0) -> Any:
    near, size = rng.uniform(-10, 90, (*count, 2)), rng.uniform(2, 70, (*count, 2))
    angle = rng.uniform(-90, 90, (*count, 1)) * (rng.rand(*count, 1) < 0.7)
    index = [np.sort(rng.randint(0, images, (*count, 1)), 0)] if images else []
    return np.concatenate(index + ([near, size, angle] if rotated else [near, near + size]), -1)


def image_info(count: int) -> Any:
    return np.concatenate([rng.randint(40, 160, (count, 2)), rng.uniform(0.5, 2, (count, 1))], 1)


def distinct(*shape: int) -> Any:
    return (rng.permutation(np.prod(shape)).reshape(shape) + 0.5) / max(np.prod(shape), 1)


def regression() -> dict[str, Any]:
    bounds = pick({}, {"angle_bound_lo": -45, "angle_bound_hi": 135}, {"angle_bound_on": 0})
    return {"legacy_plus_one": pick(0, 1), "clip_angle_thresh": pick(1.0, -1.0, 30.0), **bounds}


def generate_proposals() -> Case:
    rotated, (batch, anchors, height, width) = pick(False, False, True), rng.randint(1, [4, 6, 10, 10])
    deltas = rng.randn(batch, anchors * (4 + rotated), height, width) * pick(0.1, 0.5)
    inputs = [distinct(batch, anchors, height, width), deltas, image_info(batch), boxes(anchors, rotated=rotated)]
    limits = {"pre_nms_topN": pick(-1, 7, 100), "post_nms_topN": pick(-1, 3, 50), "min_size": pick(2.0, 16.0)}
    return inputs, 2, {"spatial_scale": pick(0.0625, 0.25), "nms_thresh": pick(0.3, 0.7), **limits, **regression()}


def bbox_transform() -> Case:
    rotated, (count, classes, images) = pick(False, True), rng.randint([0, 1, 1], [12, 5, 4])
    rois = boxes(count, rotated=rotated, images=pick(0, 1) if images == 1 else images)
    arguments = {"weights": pick([1.0] * 4, [10.0, 10.0, 5.0, 5.0]), "apply_scale": pick(0, 1), "rotated": rotated}
    return [rois, rng.randn(count, classes * (4 + rotated)), image_info(images)], 2, arguments | regression()


def box_with_nms_limit() -> Case:
    rotated, agnostic, background = pick(False, False, True), pick(0, 0, 1), pick(0, 1, 1)
    splits, classes = rng.randint(0, 25, pick(1, 1, 3)), rng.randint(2, 5)
    each = 1 if agnostic else classes - 1 + background
    regions = boxes(splits.sum(), each, rotated=rotated).reshape(splits.sum(), each * (4 + rotated))
    arguments = {
        "score_thresh": pick(0.05, 0.6),
        "nms": pick(0.1, 0.5),
        "detections_per_im": pick(0, 5, 100),
        "soft_nms_enabled": pick(0, 0, 1),
        "soft_nms_method": pick("linear", "gaussian"),
        "rotated": rotated,
        "cls_agnostic_bbox_reg": agnostic,
        "input_boxes_include_bg_cls": background,
        "output_classes_include_bg_cls": pick(0, 1),
        "legacy_plus_one": pick(0, 1),
    }
    return [distinct(splits.sum(), classes), regions, splits], 6, arguments


def regions(rotated: bool = False, **arguments: Any) -> Case:
    images = pick(1, 3)
    inputs = [rng.randn(images, *rng.randint(1, 12, 3)), boxes(rng.randint(1, 6), rotated=rotated, images=images)]
    return inputs, 1, {"pooled_h": pick(1, 4), "pooled_w": pick(2, 7), "spatial_scale": pick(0.0625, 0.1), **arguments}


def roi_align(rotated: bool = False) -> Case:
    return regions(rotated, order=pick("NCHW", "NHWC"), sampling_ratio=pick(0, 2), aligned=pick(0, 1))


def heatmap_max_keypoint() -> Case:
    count, keypoints, side = rng.randint([1, 1, 2], [4, 5, 9])
    return [rng.randn(count, keypoints, side, side), boxes(count)], 1, {"should_output_softmax": pick(0, 1)}


def collect_and_distribute() -> Case:
    counts = rng.randint(1, 9, 5)
    rois = [boxes(count, images=1) * pick(1, 8) for count in counts]
    scores = np.split(distinct(counts.sum()), counts.cumsum()[:-1])
    return rois + scores, 6, {"rpn_post_nms_topN": pick(4, 100), "legacy_plus_one": pick(0, 1)}


MAKERS = {
    "GenerateProposals": generate_proposals,
    "BBoxTransform": bbox_transform,
    "BoxWithNMSLimit": box_with_nms_limit,
    "RoIAlign": roi_align,
    "RoIAlignRotated": lambda: roi_align(rotated=True),
    "RoIPool": lambda: regions(is_test=1),
    "HeatmapMaxKeypoint": heatmap_max_keypoint,
    "CollectAndDistributeFpnRpnProposals": collect_and_distribute,
}


def results(kind: str, case: Case) -> list[Any]:
    inputs, count, arguments = case
    names, outputs = [f"x{index}" for index in range(len(inputs))], [f"y{index}" for index in range(count)]
    workspace.ResetWorkspace()
    for index, value in enumerate(inputs):
        workspace.FeedBlob(names[index], np.ascontiguousarray(value, np.float32))
    workspace.RunOperatorOnce(core.CreateOperator(kind, names, outputs, **arguments))
    return [(value.dtype.name, value.shape, value.tobytes()) for value in map(workspace.FetchBlob, outputs)]


def agree(ours: Any, theirs: Any) -> bool:
    found, wanted = (np.frombuffer(data, dtype) for dtype, _, data in (ours, theirs))
    return bool(ours[:2] == theirs[:2] and np.allclose(found, wanted, rtol=1e-3, atol=1e-3))


def main() -> int:
    cases = [(kind, make()) for kind, make in MAKERS.items() for _ in range(CASES)]
    found = [results(kind, case) for kind, case in cases]
    if sys.argv[1] == "--save":
        Path(sys.argv[2]).write_bytes(pickle.dumps(found))
        return 0
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.argv[1], "-E", __file__, "--save", f"{folder}/results"], check=True)
        wanted = pickle.loads(Path(folder, "results").read_bytes())
    wrong = [index for index in range(len(cases)) if not all(map(agree, found[index], wanted[index]))]
    for index in wrong:
        print(f"case {index} differs: {cases[index][0]} with {cases[index][1][2]}")
    print(f"{len(cases) - len(wrong)}/{len(cases)} cases of {len(MAKERS)} operators agree with the original")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
