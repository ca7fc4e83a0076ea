"""Detectron's tools and unit tests. Each model is trained from random weights, tested, shown and converted."""

from __future__ import annotations

import json
import math
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

CHECKOUT = "Detectron"
LAUNCHER = Path(__file__).with_name("_detectron_launcher.py")
MODELS = {
    "mask_fpn": "12_2017_baselines/e2e_mask_rcnn_R-50-FPN_1x.yaml",
    "mask_c4": "12_2017_baselines/e2e_mask_rcnn_R-50-C4_1x.yaml",
    "mask_group_norm": "04_2018_gn_baselines/e2e_mask_rcnn_R-50-FPN_2x_gn.yaml",
    "retinanet": "12_2017_baselines/retinanet_R-50-FPN_1x.yaml",
    "keypoints": "12_2017_baselines/e2e_keypoint_rcnn_R-50-FPN_1x.yaml",
}
UNIT_TESTS = """
    batch_permutation_op bbox_transform cfg loader restore_checkpoint smooth_l1_loss_op spatial_narrow_as_op
    zero_even_op
"""
SIZES = {
    "NUM_GPUS": 2,
    "MODEL": {"NUM_CLASSES": 2},
    "DATA_LOADER": {"NUM_THREADS": 1, "MINIBATCH_QUEUE_SIZE": 4},
    "SOLVER": {"MAX_ITER": 3, "BASE_LR": 1e-6},
    "TRAIN": {"WEIGHTS": "", "SCALES": [96], "MAX_SIZE": 128, "BATCH_SIZE_PER_IM": 8, "RPN_POST_NMS_TOP_N": 32},
    "TEST": {"SCALE": 96, "MAX_SIZE": 128, "RPN_POST_NMS_TOP_N": 8, "DETECTIONS_PER_IM": 4},
    "RESNETS": {"WIDTH_PER_GROUP": 32},
    "FPN": {"DIM": 32},
    "FAST_RCNN": {"MLP_HEAD_DIM": 32, "CONV_HEAD_DIM": 32},
    "MRCNN": {"DIM_REDUCED": 32},
    "KRCNN": {"CONV_HEAD_DIM": 32},
    "RETINANET": {"INFERENCE_TH": 0.0},
}
IMAGES = 2
KEYPOINTS = 17


def launch(checkout: Path, script: str, *arguments: str) -> str:
    command = [sys.executable, str(LAUNCHER), str(checkout), script, *arguments]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(done.stdout)
    done.check_returncode()
    return done.stdout


def write_data() -> None:
    """Noisy images with one bright person each, annotated as COCO is."""
    import cv2
    import numpy as np
    from detectron.utils.keypoints import get_keypoints

    rng = np.random.default_rng(0)
    Path("images").mkdir()
    images, annotations = [], []
    for number in range(1, IMAGES + 1):
        left, top, width, height = 16 * number, 10, 60, 70
        right, bottom = left + width, top + height
        pixels = rng.integers(100, 120, (96, 128, 3), np.uint8)
        pixels[top:bottom, left:right] += 20
        cv2.imwrite(f"images/{number}.jpg", pixels)
        images.append({"id": number, "file_name": f"{number}.jpg", "height": 96, "width": 128})
        keypoints = rng.integers([left, top, 2], [right, bottom, 3], (KEYPOINTS, 3))
        annotations.append(
            {
                "id": number,
                "image_id": number,
                "category_id": 1,
                "iscrowd": 0,
                "area": width * height,
                "bbox": [left, top, width, height],
                "segmentation": [[left, top, right, top, right, bottom, left, bottom]],
                "keypoints": keypoints.ravel().tolist(),
                "num_keypoints": KEYPOINTS,
            }
        )
    categories = [{"id": 1, "name": "person", "keypoints": get_keypoints()[0]}]
    Path("annotations.json").write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )


def write_config(published: Path) -> None:
    import yaml

    config = yaml.safe_load(published.read_text())
    for key, value in SIZES.items():
        config[key] = {**config.get(key, {}), **value} if isinstance(value, dict) else value
    Path("config.yaml").write_text(yaml.safe_dump(config))


def run_model(config: str, checkout: Path) -> str:
    sys.path.insert(0, str(checkout))
    write_data()
    write_config(checkout / "configs" / config)

    log = launch(checkout, "tools/train_net.py", "--cfg=config.yaml", "--skip-test")
    losses = [float(json.loads(stats)["loss"]) for stats in re.findall(r"json_stats: (.*)", log)]
    assert losses and all(map(math.isfinite, losses)), losses
    weights = str(next(Path().glob("train/**/model_final.pkl")))

    launch(checkout, "tools/test_net.py", "--cfg=config.yaml", "NUM_GPUS", "1", "TEST.WEIGHTS", weights)
    detections = json.loads(next(Path().glob("test/**/bbox_*_results.json")).read_text())
    assert detections

    shown = ["--output-dir=shown", "--output-ext=png", "--thresh=0"]
    launch(checkout, "tools/infer_simple.py", "--cfg=config.yaml", f"--wts={weights}", *shown, "images/1.jpg")
    assert Path("shown/1.jpg.png").exists()

    # With a test image, the converter holds the converted net's detections against those of the Python model.
    # It converts only the boxes' branch, and its check would feed the masks as dicts, which Caffe2 never took.
    # It ends every net with Faster R-CNN's operators, so no Caffe2 can run what it makes of RetinaNet.
    check = [] if "retinanet" in config else ["--test_img=images/1.jpg"]
    converted = ["--out_dir=converted", *check, "MODEL.MASK_ON", "False"]
    launch(checkout, "tools/convert_pkl_to_pb.py", "--cfg=config.yaml", *converted, "TEST.WEIGHTS", weights)
    assert Path("converted/model_init.pb").exists()
    return f"losses {losses}, {len(detections)} detections"


def run_unit_test(name: str, checkout: Path) -> str:
    sys.path.insert(0, str(checkout))
    write_data()
    log = launch(checkout, f"detectron/tests/test_{name}.py")
    return "".join(re.findall(r"Ran \d+ tests?", log))


CASES = {
    **{name: partial(run_model, config) for name, config in MODELS.items()},
    **{f"test_{name}": partial(run_unit_test, name) for name in UNIT_TESTS.split()},
}
