"""Decodes the videos of `VideoInput` with PyAV."""

import io
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

try:
    import av
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("decoding videos needs PyAV: pip install 'demitasse[video]'", name="av") from error

# The name for errors, the file's content or path, and whether it is a path.
Video = tuple[str, bytes, bool]
# A video, ascending numbers of frames, and the height and width to scale them to.
Request = tuple[Video, Sequence[int], Sequence[int]]


@contextmanager
def _opened(video: Video) -> Iterator[Any]:
    """The first video stream of a file."""
    place, content, is_path = video
    try:
        # Given a path, FFmpeg would also open addresses on the network.
        with (
            open(os.fsdecode(content), "rb") if is_path else io.BytesIO(content) as file,
            av.open(file, "r", options={"protocol_whitelist": "file"}, metadata_errors="ignore") as container,
        ):
            if not container.streams.video:
                raise RuntimeError(f"{place}: the file has no video stream")
            yield container.streams.video[0]
    except (av.FFmpegError, OSError) as error:
        raise RuntimeError(f"{place}: the video cannot be decoded: {error}") from error


def _times(stream: Any) -> list[int | None]:
    """The time of each frame that is shown, in the order of the file."""
    packets = stream.container.demux(stream)
    return [packet.pts for packet in packets if packet.size and not packet.is_discard]


def _measure(video: Video) -> tuple[int, int, int]:
    with _opened(video) as stream:
        return len(_times(stream)), stream.height, stream.width


def _frames_near(video: Video, first: int) -> Iterator[tuple[int, Any]]:
    """Numbered frames, from the last key frame before frame `first` where the file's times allow that."""
    with _opened(video) as stream:
        stored = _times(stream)
        times = sorted({time for time in stored if time is not None})
        # An AVI file stores no times, and those that FFmpeg makes up are not in the order of showing.
        if len(times) == len(stored) and stream.container.format.name != "avi":
            numbers = {time: number for number, time in enumerate(times)}
            stream.container.seek(times[first], stream=stream)
            frames = stream.container.decode(stream)
            start = next(frames, None)
            if start is not None and numbers.get(start.pts, len(times)) <= first:
                yield numbers[start.pts], start
                yield from ((numbers.get(frame.pts, -1), frame) for frame in frames)
                return
    with _opened(video) as stream:
        yield from enumerate(stream.container.decode(stream))


def _decode(request: Request) -> NDArray[np.uint8]:
    video, numbers, (height, width) = request
    pictures: list[NDArray[np.uint8]] = []
    for number, frame in _frames_near(video, numbers[0]):
        if number == numbers[len(pictures)]:
            scaled = frame.reformat(width=width, height=height, format="rgb24", interpolation="FAST_BILINEAR")
            pictures.append(scaled.to_ndarray())
            if len(pictures) == len(numbers):
                return np.stack(pictures)
    raise RuntimeError(f"{video[0]}: frame {numbers[len(pictures)]} of the video cannot be decoded")


def measure(videos: Sequence[Video], threads: int) -> list[tuple[int, int, int]]:
    """The number of frames, the height and the width of each video."""
    with ThreadPoolExecutor(max(threads, 1)) as pool:
        return list(pool.map(_measure, videos))


def decode(requests: Sequence[Request], threads: int) -> list[NDArray[np.uint8]]:
    """The frames of each request, as `[frames, height, width, 3]` with red first."""
    with ThreadPoolExecutor(max(threads, 1)) as pool:
        return list(pool.map(_decode, requests))
