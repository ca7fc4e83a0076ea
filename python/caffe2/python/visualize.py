"""Shows weights and activations as pictures, on Matplotlib's current axes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib import pyplot
from numpy.typing import NDArray

Array = NDArray[Any]


def ChannelFirst(arr: Array) -> Array:
    """`[..., H, W, C]` as `[..., C, H, W]`."""
    return np.moveaxis(arr, -1, -3)


def ChannelLast(arr: Array) -> Array:
    """`[..., C, H, W]` as `[..., H, W, C]`."""
    return np.moveaxis(arr, -3, -1)


def _mosaic(pictures: Array, columns: int, gap: int, background: float) -> Array:
    """Pictures in rows, with gaps between them."""
    count, height, width, *colours = pictures.shape
    rows = math.ceil(count / columns)
    cells = np.full((rows * columns, height + gap, width + gap, *colours), background, np.float64)
    cells[:count, :height, :width] = pictures
    grid = cells.reshape(rows, columns, *cells.shape[1:]).swapaxes(1, 2)
    sheet = grid.reshape(rows * (height + gap), columns * (width + gap), *colours)
    return sheet[: len(sheet) - gap, : sheet.shape[1] - gap]


class PatchVisualizer:
    """Draws patches, which are `[H, W]`, `[H, W, 1 or 3]`, or a flattened square. Each method returns what it drew."""

    def __init__(self, gap: int = 1) -> None:
        self.gap = gap

    def get_patch_shape(self, patch: Array) -> tuple[int, ...]:
        """The shape of a flattened square, grey or in colour."""
        for colours in (), (3,):
            side = math.isqrt(patch.size // math.prod(colours))
            if math.prod((side, side, *colours)) == patch.size:
                return (side, side, *colours)
        raise ValueError(f"the patch has {patch.size} values, but a square of them, or three times that, is wanted")

    def _pictures(self, patches: Array) -> Array:
        """Patches as `[N, H, W]` or `[N, H, W, 3]`."""
        match patches.shape[1:]:
            case (_,):
                return patches.reshape(-1, *self.get_patch_shape(patches[0]))
            case (_, _) | (_, _, 3):
                return patches
            case (_, _, 1):
                return patches[..., 0]
        raise ValueError(f"a patch has the shape {patches.shape[1:]}, but [H, W] or [H, W, 1 or 3] is wanted")

    def ShowSingle(self, patch: Array, cmap: Any = None) -> Array:
        picture: Array = self._pictures(patch[np.newaxis])[0]
        pyplot.imshow(picture, cmap=cmap or "gray")
        return picture

    def ShowMultiple(
        self, patches: Array, ncols: int | None = None, cmap: Any = None, bg_func: Callable[[Array], Any] = np.mean
    ) -> Array:
        """Draws a grid, which is about square by default. `bg_func` gives the value of the gaps from the patches."""
        columns = ncols or math.ceil(math.sqrt(len(patches)))
        sheet = _mosaic(self._pictures(patches), columns, self.gap, bg_func(patches))
        pyplot.imshow(sheet, cmap=cmap or "gray", interpolation="nearest")
        pyplot.axis("off")
        return sheet

    def ShowImages(self, patches: Array, *args: Any, **kwargs: Any) -> Array:
        """`ShowMultiple`, with the values stretched to lie between 0 and 1."""
        shifted = patches - patches.min()
        return self.ShowMultiple(shifted / (shifted.max() or 1), *args, **kwargs)

    def ShowChannels(self, patch: Array, cmap: Any = None, bg_func: Callable[[Array], Any] = np.mean) -> Array:
        """Draws each channel of `[H, W, C]` in grey. As in Caffe2, they are drawn transposed."""
        if patch.ndim != 3:
            raise ValueError(f"the patch has the shape {patch.shape}, but [H, W, C] is wanted")
        return self.ShowMultiple(patch.T, cmap=cmap, bg_func=bg_func)


def _with_channels_first(show: Callable[..., Array]) -> Any:
    def show_moved(patch: Array, *args: Any, **kwargs: Any) -> Array:
        return show(ChannelLast(patch), *args, **kwargs)

    return staticmethod(show_moved)


_DEFAULT = PatchVisualizer()


class NHWC:
    """The methods of a `PatchVisualizer`, as functions."""

    ShowSingle = _DEFAULT.ShowSingle
    ShowMultiple = _DEFAULT.ShowMultiple
    ShowImages = _DEFAULT.ShowImages
    ShowChannels = _DEFAULT.ShowChannels


class NCHW:
    """The functions of `NHWC`, for patches that have their channels first."""

    ShowSingle = _with_channels_first(NHWC.ShowSingle)
    ShowMultiple = _with_channels_first(NHWC.ShowMultiple)
    ShowImages = _with_channels_first(NHWC.ShowImages)
    ShowChannels = _with_channels_first(NHWC.ShowChannels)
