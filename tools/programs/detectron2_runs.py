"""Detectron2: exports R-CNNs with `Caffe2Tracer`, and holds the exported nets against the PyTorch models."""

from __future__ import annotations

import sys
from functools import partial
from pathlib import Path
from typing import Any

CHECKOUT = "detectron2"

SMALL = {
    "MODEL.DEVICE": "cpu",
    "MODEL.WEIGHTS": "",
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 8,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 4,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 16,
    "MODEL.FPN.OUT_CHANNELS": 16,
    "MODEL.RPN.PRE_NMS_TOPK_TEST": 200,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 50,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 32,
    "MODEL.ROI_MASK_HEAD.CONV_DIM": 16,
    "MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS": (16, 16),
    "MODEL.ROI_HEADS.NUM_CLASSES": 1,
    "MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.05,
    # Untrained weights keep their activations in range only for pixels near one.
    "MODEL.PIXEL_STD": [57.0, 57.0, 57.0],
    "TEST.DETECTIONS_PER_IMAGE": 10,
}


def detections(model: Any, image: Any) -> Any:
    import torch

    with torch.no_grad():
        (result,) = model([{"image": image}])
    instances = result["instances"]
    return instances[instances.scores.argsort(descending=True)]


def export_and_run(configuration: str, checkout: Path) -> str:
    import PIL.Image

    # Pillow 10 dropped this name.
    PIL.Image.LINEAR = PIL.Image.BILINEAR
    sys.path.insert(0, str(checkout))
    import torch
    from detectron2.config import get_cfg
    from detectron2.export import Caffe2Model, Caffe2Tracer
    from detectron2.modeling import build_model

    cfg = get_cfg()
    cfg.merge_from_file(str(checkout / "configs" / configuration))
    cfg.merge_from_list([item for pair in SMALL.items() for item in pair])
    torch.manual_seed(0)
    model = build_model(cfg).eval()
    traced_on, other_size = (torch.rand(3, *size) * 255 for size in [(128, 160), (192, 128)])
    # Untrained, the mask head gives the same answer for every pixel. Its bias is moved into the middle of its outputs.
    if cfg.MODEL.MASK_ON:
        predictor = model.roi_heads.mask_head.predictor
        torch.nn.init.normal_(predictor.weight, std=0.1)
        logits = []
        hook = predictor.register_forward_hook(lambda layer, inputs, output: logits.append(output))
        detections(model, traced_on)
        hook.remove()
        predictor.bias.data -= logits[0].median()

    images = [traced_on, other_size]
    expected = [detections(model, image) for image in images]
    tracer = Caffe2Tracer(cfg, model, [{"image": traced_on}])
    tracer.export_caffe2().save_protobuf("exported")
    # The tracer leaves Detectron2's own functions replaced, and then no keypoints are returned.
    tracer.traceable_model.roi_heads_patcher.unpatch_roi_heads()
    exported = Caffe2Model.load_protobuf("exported")
    figures = []
    for image, wanted in zip(images, expected):  # noqa: B905
        found = detections(exported, image)
        assert len(found) == len(wanted) > 0, (len(found), len(wanted))
        torch.testing.assert_close(found.scores, wanted.scores, rtol=0, atol=1e-4)
        torch.testing.assert_close(found.pred_boxes.tensor, wanted.pred_boxes.tensor, rtol=0, atol=0.01)
        figures.append(f"{len(found)} boxes, scores sum to {found.scores.sum():.4f}")
        if cfg.MODEL.MASK_ON:
            assert (found.pred_masks != wanted.pred_masks).float().mean() < 1e-3
            figures.append(f"{found.pred_masks.sum()} mask pixels")
        if cfg.MODEL.KEYPOINT_ON:
            # A keypoint is the peak of a heat map, and rounding may pick another of two equal peaks.
            distances = (found.pred_keypoints - wanted.pred_keypoints)[..., :2].norm(dim=-1)
            share = (distances < 0.01).float().mean()
            assert share > 0.95, share
            figures.append(f"{share:.0%} of keypoints in place")
    return "; ".join(figures)


CASES = {
    "faster": partial(export_and_run, "COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml"),
    "faster_c4": partial(export_and_run, "COCO-Detection/faster_rcnn_R_50_C4_1x.yaml"),
    "mask": partial(export_and_run, "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml"),
    "keypoint": partial(export_and_run, "COCO-Keypoints/keypoint_rcnn_R_50_FPN_1x.yaml"),
}
