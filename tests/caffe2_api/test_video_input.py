"""`VideoInput`, against decoding every frame in order."""

import av
import numpy as np
import pytest
from records import examples, run, write

from caffe2.proto import caffe2_pb2
from caffe2.python import core

MEANS, DEVIATIONS = np.float32([110.201, 100.64, 95.9966]), np.float32([58.1489, 56.4701, 55.3324])
ONE_LABEL = [[np.int32([5])]]
PLAIN = {"batch_size": 1, "length_rgb": 3, "crop_size": 32, "video_res_type": 2, "random_crop": 0, "random_mirror": 0}


def encode(path, codec="mpeg4"):
    """Writes 40 frames of 32 x 48 pixels, with frames that refer to later ones, and returns them as decoded."""
    texture = np.random.default_rng(0).integers(256, size=(8, 22, 3), dtype=np.uint8).repeat(4, 0).repeat(4, 1)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=25, options={"g": "8", "bf": "2"})
        stream.height, stream.width = 32, 48
        for number in range(40):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(texture[:, number : number + 48].copy())))
        container.mux(stream.encode())
    return decode(path)


def decode(path, **size):
    with av.open(str(path)) as container:
        frames = container.decode(video=0)
        return np.stack([frame.to_ndarray(format="rgb24", interpolation="FAST_BILINEAR", **size) for frame in frames])


def clip(frames):
    return ((frames - MEANS) / DEVIATIONS).transpose(3, 0, 1, 2)


def batch(tmp_path, video, rows=ONE_LABEL, outputs="xy", **options):
    proto = caffe2_pb2.TensorProto(data_type=core.DataType.STRING, string_data=[video])
    run("CreateDB", [], ["reader"], db=write("lmdb", tmp_path / "db", examples((proto, *row) for row in rows)))
    seeded = core.DeviceOption(caffe2_pb2.CPU, random_seed=1)
    return run("VideoInput", ["reader"], outputs, device_option=seeded, **PLAIN | options)


@pytest.mark.parametrize(
    ("name", "codec"), [("v.avi", "mpeg4"), ("v.mp4", "mpeg4"), ("v.mp4", "h264"), ("v.mkv", "h264"), ("v.ts", "h264")]
)
def test_a_clip_starts_at_its_frame(tmp_path, name, codec):
    frames = encode(tmp_path / name, codec)
    rows = [(np.int32([start % 3]), np.int32([start]), np.int64([2**40 + start])) for start in range(36)]
    options = {"decode_type": 2, "sampling_rate_rgb": 2, "use_local_file": 1, "get_video_id": 1, "get_start_frame": 1}
    clips, labels, ids, starts = batch(tmp_path, bytes(tmp_path / name), rows, "xyis", batch_size=36, **options)
    np.testing.assert_allclose(clips, [clip(frames[start : start + 5 : 2, :, 8:40]) for start in range(36)], atol=1e-6)
    assert [labels.tolist(), starts.tolist(), ids.tolist()] == np.array(rows)[..., 0].T.tolist()


def test_clips_and_crops_are_spread_evenly(tmp_path):
    encode(tmp_path / "v.mp4")
    frames = decode(tmp_path / "v.mp4", height=16, width=24)
    options = {"decode_type": 1, "clip_per_video": 3, "crop_per_clip": 2, "do_multi_label": 1, "num_of_class": 4}
    options |= {"video_res_type": 1, "short_edge": 16, "crop_size": 16}
    clips, labels = batch(tmp_path, (tmp_path / "v.mp4").read_bytes(), [[np.int32([0, 3])]], **options)
    wanted = [clip(frames[start : start + 3, :, left : left + 16]) for start in (0, 18, 37) for left in (0, 8)]
    np.testing.assert_allclose(clips, wanted, atol=1e-6)
    assert labels.tolist() == [[1, 0, 0, 1]] * 6


def test_random_clips_are_all_the_possible_ones(tmp_path):
    encode(tmp_path / "v.mp4")
    options = {"batch_size": 150, "length_rgb": 39, "random_crop": 1, "random_mirror": 1}
    options |= {"video_res_type": 0, "scale_h": 8, "scale_w": 10, "crop_size": 8}
    clips, _ = batch(tmp_path, (tmp_path / "v.mp4").read_bytes(), **options)
    frames = decode(tmp_path / "v.mp4", height=8, width=10)
    cuts = [clip(frames[start : start + 39, :, left : left + 8]) for start in range(2) for left in range(3)]
    assert {row.tobytes() for row in clips} == {cut[..., ::step].tobytes() for cut in cuts for step in (1, -1)}


@pytest.mark.parametrize(
    ("video", "options", "message"),
    [
        (None, {"length_rgb": 41}, 'record "00000": the video has 40 frames, but a clip spans 41'),
        (None, {"crop_size": 33}, "too small to crop 33 x 33"),
        (None, {"decode_type": 2}, "lacks an int32 start frame"),
        (None, {"get_optical_flow": 1}, "not optical flow"),
        (b"no video", {}, 'record "00000": the video cannot be decoded'),
        (b"gone.mp4", {"use_local_file": 1}, r"\(gone.mp4\).*No such file"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, video, options, message):
    encode(tmp_path / "v.mp4")
    with pytest.raises(RuntimeError, match=message):
        batch(tmp_path, video or (tmp_path / "v.mp4").read_bytes(), **options)
