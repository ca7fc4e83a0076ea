"""The detection operators against torchvision and against their definitions. The sweep checks their gradients."""

import numpy as np
import pytest
import torch
import torchvision.ops as vision
from torch.nn import functional

from caffe2.python import core, workspace

BOXES = torch.tensor([[1, 2.0, 3.0, 17.0, 12.0], [0, 0.0, 4.0, 9.0, 15.0]])


def run(kind, *inputs, outputs=1, **arguments):
    blobs, names = workspace.C.Workspace(), [f"x{index}" for index in range(len(inputs))]
    for name, value in zip(names, inputs, strict=True):
        blobs.create_blob(name).feed(np.asarray(value))
    blobs.run(core.CreateOperator(kind, names, [f"y{index}" for index in range(outputs)], **arguments))
    results = [torch.from_numpy(np.asarray(blobs.fetch_blob(f"y{index}"))) for index in range(outputs)]
    return results if outputs > 1 else results[0]


def close(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("aligned", "ratio"), [(False, 0), (True, 2)])
def test_roi_align(aligned, ratio):
    x, arguments = torch.randn(2, 3, 8, 9), {"aligned": aligned, "sampling_ratio": ratio, "spatial_scale": 0.5}
    wanted = vision.roi_align(x, BOXES, (3, 2), **arguments)
    close(run("RoIAlign", x, BOXES, pooled_h=3, pooled_w=2, **arguments), wanted)
    # A box that is turned by half a circle shows the same pixels upside down.
    centred = torch.cat([BOXES[:, :1], vision.box_convert(BOXES[:, 1:], "xyxy", "cxcywh"), torch.full((2, 1), 180)], 1)
    close(run("RoIAlignRotated", x, centred, pooled_h=3, pooled_w=2, **arguments), wanted.flip(2, 3))


@pytest.mark.parametrize("kind", ["RoIPool", "RoIPoolF"])
def test_roi_pool(kind):
    x = torch.randn(2, 3, 8, 9)
    close(run(kind, x, BOXES, pooled_h=3, pooled_w=2, spatial_scale=0.5), vision.roi_pool(x, BOXES, (3, 2), 0.5))


def test_position_sensitive_pooling_reads_one_channel_for_each_bin():
    x = torch.randn(1, 8, 6, 6)
    y, channels = run("PSRoIPool", x, np.float32([[0, 2, 0, 5, 3]]), outputs=2, group_size=2, output_dim=2)
    means = functional.avg_pool2d(x[0, :, :4, 2:], 2).reshape(2, 4, 4)
    close(y, means.diagonal(dim1=1, dim2=2).reshape(1, 2, 2, 2))
    assert channels.flatten().tolist() == list(range(8))


def test_proposals_are_the_best_anchors_that_overlap_little():
    scores, anchors = torch.rand(1, 2, 4, 5), torch.tensor([[0.0, 0, 30, 30], [0, 0, 45, 20]])
    shifts = 16.0 * torch.cartesian_prod(torch.arange(4), torch.arange(5)).flip(1).repeat(1, 2)
    boxes = vision.clip_boxes_to_image((anchors[:, None] + shifts).reshape(-1, 4), (70, 100))
    kept = vision.nms(boxes, scores.flatten(), 0.3)[:6]
    inputs = scores, torch.zeros(1, 8, 4, 5), np.float32([[70, 100, 1]]), anchors
    arguments = {"post_nms_topN": 6, "nms_thresh": 0.3, "min_size": 0, "legacy_plus_one": False}
    rois, found = run("GenerateProposals", *inputs, outputs=2, **arguments)
    close(rois[:, 1:], boxes[kept])
    close(found, scores.flatten()[kept])


def test_legacy_boxes_count_their_last_pixel():
    deltas, info = np.float32([[0.5, 0, np.log(2), 0]]), np.float32([[100, 100, 1]])
    close(run("BBoxTransform", np.float32([[10, 10, 19, 19]]), deltas, info), torch.tensor([[10.0, 10, 29, 19]]))


def test_deformable_convolution():
    # Caffe2 and torchvision differ within a pixel of the border, so the samples stay inside.
    x, offsets, w, b = torch.randn(2, 4, 9, 9), torch.rand(2, 36, 3, 3), torch.randn(6, 2, 3, 3), torch.randn(6)
    offsets = offsets * (torch.arange(3) < 2)[:, None] * (torch.arange(3) < 2)
    found = run("DeformConv", x, offsets, w, b, kernel=3, stride=2, dilation=2, group=2, deformable_group=2)
    close(found, vision.deform_conv2d(x, offsets, w, b, stride=2, dilation=2))


def test_smooth_losses():
    x, y, inside, outside = torch.randn(4, 3, 8)
    wanted = (outside * functional.smooth_l1_loss(inside * x, inside * y, beta=0.5, reduction="none")).sum() * 2 / 3
    close(run("SmoothL1Loss", x, y, inside, outside, beta=0.5, scale=2.0), wanted)
    maps, targets = torch.randn(2, 8, 3, 3), torch.randn(2, 4)
    picked = torch.stack([maps[1, 4:, 2, 0], maps[0, :4, 1, 1]])
    found = run("SelectSmoothL1Loss", maps, targets, np.float32([[1, 4, 2, 0], [0, 0, 1, 1]]), np.float32([4]))
    close(found, functional.smooth_l1_loss(picked, targets, reduction="sum") / 4)


def test_losses_of_classes():
    x, labels, count = torch.randn(2, 6, 2, 2) * 3, torch.randint(-1, 3, (2, 2, 2, 2), dtype=torch.int32), np.float32(5)
    rows, kept = x.reshape(2, 2, 3, 2, 2).movedim(2, -1)[labels >= 0], labels[labels >= 0].long()
    wanted = vision.sigmoid_focal_loss(rows, functional.one_hot(kept, 4)[:, 1:].float(), 0.25, 2, "sum") / 5
    close(run("SigmoidFocalLoss", x, labels, count, num_classes=3, gamma=2.0), wanted)

    right = rows.softmax(1).gather(1, kept[:, None])[:, 0]
    loss, chances = run("SoftmaxFocalLoss", x, labels, count, outputs=2, num_classes=3, gamma=2.0)
    close(loss, -(torch.where(kept > 0, 0.25, 0.75) * (1 - right) ** 2 * right.log()).sum() / 5)
    for found in (chances, run("GroupSpatialSoftmax", x, num_classes=3)):
        close(found, x.reshape(4, 3, 2, 2).softmax(1).reshape(x.shape))

    logits, targets = x[:, :2], labels.clamp(max=1)
    wanted = functional.binary_cross_entropy_with_logits(logits[targets >= 0], targets[targets >= 0].float())
    close(run("SigmoidCrossEntropyLoss", logits, targets), wanted)


def test_picking_from_maps():
    x, (scale, bias) = torch.randn(3, 2, 4, 5), torch.randn(2, 2)
    close(run("UpsampleNearest", x, scale=3), functional.interpolate(x, scale_factor=3))
    close(run("SpatialNarrowAs", x, torch.zeros(3, 1, 2, 3)), x[..., :2, :3])
    close(run("SampleAs", x, np.int32([2, 0, 1])), x[::2])
    close(run("AffineNd", x[..., None], scale, bias)[..., 0], x * scale[:, None, None] + bias[:, None, None])
    close(run("PoolPointsInterp", x, np.float32([[2, 3, 4]]), spatial_scale=0.5)[0], x[2, :, 2, 1:3].mean(1))
