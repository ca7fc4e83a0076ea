"""Reading images and videos."""

from typing import Any


def image_input(
    model: Any, blob_in: Any, blob_out: Any, order: str = "NCHW", use_gpu_transform: bool = False, **kwargs: Any
) -> Any:
    """Decodes a batch into the blobs `[images, labels, ...]`, with the images in the layout `order`."""
    if order != "NCHW" or use_gpu_transform:
        return model.net.ImageInput(blob_in, blob_out, use_gpu_transform=order == "NCHW" or None, **kwargs)
    images, *others = blob_out
    channels_last, *others = model.net.ImageInput(blob_in, [images + "_nhwc", *others], **kwargs)
    return model.net.NHWC2NCHW(channels_last, images), *others


def video_input(model: Any, blob_in: Any, blob_out: Any, **kwargs: Any) -> Any:
    """Decodes a batch into the blobs `[clips, labels, ...]`."""
    return model.net.VideoInput(blob_in, blob_out, **kwargs)
