"""More helpers, for images and boxes. Generated code holds a copy of each function that it uses."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def same_pads(x: Tensor, kernel: list[int], stride: list[int], dilation: list[int], upper: bool) -> list[int]:
    """The pads for `F.pad` that make a window's output the input over the stride."""
    pads: list[int] = []
    for size, taps, step, gap in zip(x.shape[2:], kernel, stride, dilation, strict=True):
        total = max((size - 1) // step * step + (taps - 1) * gap + 1 - size, 0)
        pads[:0] = sorted([total // 2, total - total // 2], reverse=not upper)
    return pads


def average_pool(x: Tensor, kernel: list[int], stride: list[int], pads: list[int], count_include_pad: bool) -> Tensor:
    pool = (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)[len(kernel) - 1]
    means = pool(F.pad(x, pads), kernel, stride)
    return means if count_include_pad else means / pool(F.pad(x.new_ones(1, 1, *x.shape[2:]), pads), kernel, stride)


def power_pool(x: Tensor, kernel: list[int], stride: list[int], pads: list[int], p: int) -> Tensor:
    return (average_pool(x.abs() ** p, kernel, stride, pads, True) * math.prod(kernel)) ** (1 / p)


def depth_to_space(x: Tensor, block: int) -> Tensor:
    """`F.pixel_shuffle`, for channels that vary faster than the place in the block."""
    return F.pixel_shuffle(x.unflatten(1, (block * block, -1)).transpose(1, 2).flatten(1, 2), block)


def space_to_depth(x: Tensor, block: int) -> Tensor:
    return F.pixel_unshuffle(x, block).unflatten(1, (-1, block * block)).transpose(1, 2).flatten(1, 2)


def resize(
    x: Tensor, scales: list[float] | None, sizes: list[int] | None, mode: str, coordinates: str, cubic: float = -0.75
) -> Tensor:
    """ONNX's Resize. The mode is linear, cubic, or the way to round to the nearest."""
    if mode in ("linear", "cubic") and not x.is_floating_point():
        exact = resize(x.double(), scales, sizes, mode, coordinates, cubic)
        return exact.round().clamp(torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max).to(x.dtype)
    factors = scales or [new / max(old, 1) for new, old in zip(sizes or x.shape, x.shape, strict=True)]
    if x.dim() == 4 and x.is_floating_point() and x.numel() and factors[:2] == [1, 1]:
        counts = sizes[2:] if sizes else [factor * old for factor, old in zip(factors[2:], x.shape[2:], strict=True)]
        is_whole = all(count == int(count) > 1 for count in counts)
        if is_whole and mode == "linear" and coordinates in ("align_corners", "half_pixel", "pytorch_half_pixel"):
            return F.interpolate(x, list(map(int, counts)), mode="bilinear", align_corners=coordinates[0] == "a")
        is_repeated = (mode, coordinates) in [("floor", "asymmetric"), ("round_prefer_floor", "half_pixel")]
        if is_whole and is_repeated and all(factor == int(factor) for factor in factors):
            return F.interpolate(x, list(map(int, counts)), mode="nearest-exact")
    for axis, size in enumerate(x.shape):
        scale = torch.tensor(scales[axis]).item() if scales else (sizes or x.shape)[axis] / size if size else 1
        count = int(torch.tensor(scale) * size) if scales else (sizes or x.shape)[axis]
        if scale == 1:
            continue
        places = torch.arange(count, dtype=torch.float64, device=x.device)
        if coordinates == "align_corners" or (coordinates == "pytorch_half_pixel" and count == 1):
            places = places * (size - 1) / max(count - 1, 1)
        else:
            places = places / scale if coordinates == "asymmetric" else (places + 0.5) / scale - 0.5
        places = places.round(decimals=9)
        rounded = {"floor": places, "ceil": places.ceil(), "round_prefer_ceil": places + 0.5}
        first = rounded.get(mode, (places - 0.5).ceil() if mode == "round_prefer_floor" else places).floor()
        terms = []
        for tap in {"linear": (0, 1), "cubic": (-1, 0, 1, 2)}.get(mode, (0,)):
            picked, gap = x.index_select(axis, (first + tap).clamp(0, size - 1).long()), (places - first - tap).abs()
            near, far = ((cubic + 2) * gap - cubic - 3) * gap**2 + 1, cubic * (((gap - 5) * gap + 8) * gap - 4)
            weights = {"linear": 1 - gap, "cubic": torch.where(gap < 1, near, far)}.get(mode)
            ones = [1] * (x.dim() - axis - 1)
            terms.append(picked if weights is None else picked * weights.to(x.dtype).reshape(-1, *ones))
        x = sum(terms[1:], terms[0])
    return x


def bin_taps(low: Tensor, high: Tensor, size: int, bins: int, samples: int, aligned: bool) -> tuple[Tensor, Tensor]:
    """Along one axis: for each box and bin, the pixels that its bilinear samples read, and their shares in the mean."""
    width = ((high - low) if aligned else (high - low).clamp(min=1)) / bins
    counts = (torch.full_like(width, samples) if samples > 0 else width.ceil())[:, None, None]
    steps = torch.arange(samples if samples > 0 else max(int(counts.max()), 1), device=low.device)
    starts = low[:, None] + width[:, None] * torch.arange(bins, device=low.device)
    places = starts[..., None] + (steps + 0.5) * width[:, None, None] / counts.clamp(min=1)
    shares = ((steps < counts) & (places >= -1) & (places <= size)) / counts.clamp(min=1)
    places = places.nan_to_num().clamp(0, size - 1)
    first, beyond = places.floor().long(), places.frac()
    pixels = torch.cat([first, (first + 1).clamp(max=size - 1)], 2)
    return pixels, torch.cat([shares * (1 - beyond), shares * beyond], 2)


def roi_align(
    x: Tensor, boxes: Tensor, images: Tensor, size: list[int], scale: float, samples: int, aligned: bool
) -> Tensor:
    """Each bin is a weighted sum of pixels, and so a bag of rows of a table that has a row for each pixel."""
    _, channels, height, width = x.shape
    if not len(boxes):
        return x.new_zeros(0, channels, *size)
    left, upper, right, lower = (boxes.detach().float() * scale - (0.5 if aligned else 0)).unbind(1)
    rows, row_shares = bin_taps(upper, lower, height, size[0], samples, aligned)
    columns, column_shares = bin_taps(left, right, width, size[1], samples, aligned)
    rows = rows + images.long()[:, None, None] * height
    pixels = rows[:, :, None, :, None] * width + columns[:, None, :, None, :]
    shares = row_shares[:, :, None, :, None] * column_shares[:, None, :, None, :]
    bags, shares = (each.flatten(3).flatten(0, 2) for each in (pixels, shares.type_as(x)))
    table = x.permute(0, 2, 3, 1).reshape(-1, channels).contiguous()
    sums = F.embedding_bag(bags, table, per_sample_weights=shares, mode="sum")
    return sums.reshape(len(boxes), *size, channels).permute(0, 3, 1, 2).contiguous()


def roi_pool(x: Tensor, rois: Tensor, size: list[int], scale: float) -> Tensor:
    result = x.new_zeros(len(rois), x.shape[1], *size)
    scaled = rois[:, 1:] * scale
    corners = (scaled + 0.5 * scaled.sign()).trunc()
    for index, (image, corner) in enumerate(zip(rois[:, 0].long().tolist(), corners.cpu(), strict=True)):
        spans = []
        for bins, (low, high) in zip(size, (corner[1::2], corner[::2]), strict=True):
            edges = torch.arange(bins + 1) * ((high - low + 1).clamp(min=1) / bins)
            starts, ends = ((part + low).clamp(min=0).long().tolist() for part in (edges.floor(), edges.ceil()))
            spans.append(list(map(slice, starts, ends[1:])))
        for row, rows in enumerate(spans[0]):
            for column, columns in enumerate(spans[1]):
                if (window := x[image, :, rows, columns]).numel():
                    result[index, :, row, column] = window.amax((1, 2))
    return result


def suppress(boxes: Tensor, scores: Tensor, most: int | None, overlap: float | None, least: float | None) -> Tensor:
    """Non-maximum suppression. Each row of the result is an image, a class and a box."""
    kept, corners = [], boxes.detach().cpu().unflatten(2, (2, 2)).sort(2).values
    for image, classes in enumerate(scores.detach().cpu()):
        low, high = corners[image].unbind(1)
        areas = (high - low).prod(1)
        for label, score in enumerate(classes):
            order = score.argsort(descending=True, stable=True)
            order = order if least is None else order[score[order] > least]
            for _ in range(min(most or 0, len(order))):
                best, rest = order[0], order[1:]
                kept.append([image, label, int(best)])
                common = (high[rest].minimum(high[best]) - low[rest].maximum(low[best])).clamp(min=0).prod(1)
                order = rest[~(common / (areas[rest] + areas[best] - common) > (overlap or 0))]
                if not len(order):
                    break
    return torch.tensor(kept, dtype=torch.int64, device=boxes.device).reshape(-1, 3)
