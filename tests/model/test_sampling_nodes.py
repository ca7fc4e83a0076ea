"""ONNX's nodes for detectors and for sampling images, beyond what its own cases cover."""

import itertools

import numpy as np
import pytest
import torch
from graphs import assert_same, load, one_node, run, run_in_onnx_runtime
from nets import random


def compute(kind, inputs, folder, outputs=1, **attributes):
    source, feeds = one_node(kind, inputs, outputs, domain="", **attributes)
    return run(load(source, folder), feeds)


def check(kind, inputs, folder, outputs=1, **attributes):
    wanted = run_in_onnx_runtime(*one_node(kind, inputs, outputs, domain="", **attributes))
    assert_same(compute(kind, inputs, folder, outputs, **attributes), wanted)


@pytest.mark.parametrize("centred", [0, 1])
def test_suppression_with_ties_and_boxes_without_area(centred, tmp_path):
    generator = np.random.default_rng(0)
    boxes = generator.integers(0, 12, (2, 300, 4)).astype("f")
    scores = generator.integers(0, 50, (2, 3, 300)).astype("f")
    most, overlap, least = np.array([40]), np.array([0.31], "f"), np.array([20], "f")
    for rest in [[most, overlap, least], [most, overlap], [most, None, least], []]:
        check("NonMaxSuppression", [boxes, scores, *rest], tmp_path, center_point_box=centred)
    check("NonMaxSuppression", [boxes[:, :0], scores[..., :0], most], tmp_path)


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("transformation", ["half_pixel", "output_half_pixel"])
def test_roi_align_with_boxes_that_are_off_the_map_or_inside_out(mode, transformation, tmp_path):
    generator = np.random.default_rng(0)
    boxes = generator.uniform(-9, 40, (60, 4)).astype("f")
    inputs = [random(2, 5, 13, 17), boxes, generator.integers(0, 2, 60)]
    attributes = {"mode": mode, "coordinate_transformation_mode": transformation, "spatial_scale": 0.5}
    check("RoiAlign", inputs, tmp_path, output_height=3, output_width=2, sampling_ratio=2, **attributes)
    boxes[:, 2:] = boxes[:, :2] + generator.uniform(0.1, 20, (60, 2))
    check("RoiAlign", inputs, tmp_path, output_height=3, output_width=2, **attributes)
    check("RoiAlign", [inputs[0], boxes[:0], inputs[2][:0]], tmp_path, **attributes)


def test_max_roi_pool(tmp_path):
    boxes = np.array([[0, 1, 2, 20, 15], [1, 0, 0, 7, 30], [1, 6, 6, 6, 6]], "f")
    check("MaxRoiPool", [random(2, 3, 13, 17), boxes], tmp_path, pooled_shape=[3, 2], spatial_scale=0.5)


@pytest.mark.parametrize("dtype", ["f", "d"])
@pytest.mark.parametrize(
    ("mode", "sizes"),
    [("linear", (9, 14)), ("nearest", (9, 14)), ("cubic", (9, 14)), ("linear", (1, 3)), ("linear", (3, 4, 5))],
)
def test_grid_sample_is_pytorch_s(mode, sizes, dtype, tmp_path):
    x = random(2, 3, *sizes).astype(dtype)
    points = (60, 50) if len(sizes) == 2 else (3, 7, 5)
    grid = np.random.default_rng(0).uniform(-3, 3, (2, *points, len(sizes))).astype(dtype)
    for padding, aligns in itertools.product(["zeros", "border", "reflection"], [False, True]):
        name = mode if mode == "nearest" else f"bi{mode}"
        wanted = torch.nn.functional.grid_sample(torch.tensor(x), torch.tensor(grid), name, padding, aligns).numpy()
        found = compute("GridSample", [x, grid], tmp_path, mode=mode, padding_mode=padding, align_corners=int(aligns))
        assert_same(found, [wanted], 5e-5 if dtype == "f" else 1e-12)


def test_deformable_convolution(tmp_path):
    inputs = [random(2, 12, 9, 11), random(6, 4, 3, 2), 2 * random(2, 24, 5, 10), random(6), random(2, 12, 5, 10)]
    attributes = {"group": 3, "offset_group": 2, "strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 2, 1]}
    check("DeformConv", inputs, tmp_path, **attributes)
    check("DeformConv", inputs[:3], tmp_path, **attributes)


def test_col2im(tmp_path):
    inputs = [random(2, 18, 50), np.array([9, 11]), np.array([3, 2])]
    check("Col2Im", inputs, tmp_path, strides=[2, 1], dilations=[1, 2], pads=[1, 0, 2, 1])


def test_unpooling_is_pytorch_s(tmp_path):
    x = torch.tensor(random(2, 3, 7, 9))
    pooled, indices = torch.nn.functional.max_pool2d(x, 2, return_indices=True)
    wanted = torch.nn.functional.max_unpool2d(pooled, indices, 2, output_size=(7, 9)).numpy()
    inputs = [pooled.numpy(), indices.numpy() + 63 * np.arange(6).reshape(2, 3, 1, 1), np.array(x.shape)]
    assert_same(compute("MaxUnpool", inputs, tmp_path, kernel_shape=[2, 2], strides=[2, 2]), [wanted])
