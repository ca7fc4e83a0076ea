"""Runs one of Detectron's scripts, with the few changes that it needs.

python _detectron_launcher.py CHECKOUT SCRIPT [ARGUMENT ...]
"""

from __future__ import annotations

import os
import runpy
import sys
import types
from pathlib import Path
from typing import IO, Any


def use_made_up_data() -> None:
    """Every COCO data set becomes the one in the working directory."""
    from detectron.datasets import dataset_catalog

    for name, entry in dataset_catalog._DATASETS.items():
        if "coco_2014" in name:
            entry.update(image_directory="images", annotation_file="annotations.json")


def supply_internal_import() -> None:
    """The converter imports two public modules by a path that only Facebook's own build had."""
    from caffe2.python.predictor import predictor_exporter, predictor_py_utils

    module = types.SimpleNamespace(predictor_exporter=predictor_exporter, predictor_py_utils=predictor_py_utils)
    sys.modules["caffe2.caffe2.fb.predictor"] = module


def skip_building_the_example_operator() -> None:
    """`make ops` compiles ZeroEven against Caffe2's C++ headers. Here it is built in."""
    from detectron.utils import env

    env.get_custom_ops_lib = env.get_detectron_ops_lib


def adapt_to_newer_libraries() -> None:
    import cv2
    import yaml
    from detectron.utils import env
    from pycocotools import mask

    # Since PyYAML 5, `load` refuses the NumPy values in the configuration that Detectron keeps with its weights.
    env.yaml_load = yaml.unsafe_load
    # OpenCV once took sizes as floats.
    resize = cv2.resize
    cv2.resize = lambda image, size, *rest, **named: resize(image, size and tuple(map(int, size)), *rest, **named)
    # The COCO API once ignored surplus flags.
    iou = mask.iou
    mask.iou = lambda boxes, truths, is_crowd: iou(boxes, truths, is_crowd[: len(truths)])


def adapt_to_python_3() -> None:
    """The unit tests write text to binary files, and give a path as bytes."""
    import yaml
    from detectron.utils import env, io

    env.yaml_dump = lambda data, file=None: yaml.dump(data, file, encoding="utf-8" if file else None)
    cache_url = io.cache_url
    io.cache_url = lambda path, folder: cache_url(os.fsdecode(path), folder)


def open_as_python_2(path: str, mode: str = "r") -> IO[Any]:
    """The converter writes a `str` to a file that it opens as binary."""
    return open(path, "w" if path.endswith(".pbtxt") else mode)


def main() -> None:
    checkout = Path(sys.argv[1])
    script = checkout / sys.argv[2]
    sys.path[0] = str(checkout)
    sys.argv[:3] = [str(script)]
    use_made_up_data()
    supply_internal_import()
    skip_building_the_example_operator()
    adapt_to_newer_libraries()
    adapt_to_python_3()
    runpy.run_path(str(script), {"open": open_as_python_2}, run_name="__main__")


if __name__ == "__main__":
    main()
