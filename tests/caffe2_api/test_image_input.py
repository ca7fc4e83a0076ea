"""`ImageInput`, against NumPy, Pillow and OpenCV."""

import io

import cv2
import numpy as np
import pytest
from PIL import Image
from records import examples, run, write

from caffe2.proto import caffe2_pb2
from caffe2.python import core

SEEDED = core.DeviceOption(caffe2_pb2.CPU, random_seed=1)
ROWS, COLUMNS = np.mgrid[:60, :90]
# Blue and green tell where a pixel came from.
RAMPS = np.stack([ROWS * 4, COLUMNS * 2, 128 + 60 * np.sin(ROWS / 9 + COLUMNS / 13)], axis=2).astype(np.uint8)


def batch(tmp_path, pixels, **options):
    raw = caffe2_pb2.TensorProto(data_type=core.DataType.BYTE, dims=pixels.shape, byte_data=pixels.tobytes())
    db = write("minidb", tmp_path / "db", examples([(raw, np.int32([0]))]))
    return run("ImageInput", [], ["x", "y"], db=db, device_option=SEEDED, **{"batch_size": 1, **options})[0]


def test_images_are_cropped_and_normalised_with_blue_first(tmp_path):
    rgb = np.random.default_rng(0).integers(256, size=(6, 10, 3), dtype=np.uint8)
    Image.fromarray(rgb).save(png := io.BytesIO(), "png")
    encoded = caffe2_pb2.TensorProto(data_type=core.DataType.STRING, string_data=[png.getvalue()])
    raw = caffe2_pb2.TensorProto(data_type=core.DataType.BYTE, dims=rgb.shape, byte_data=rgb[..., ::-1].tobytes())
    rows = [(encoded, np.int32([0, 2])), (raw, np.int32([1]))]
    run("CreateDB", [], ["reader"], db=write("lmdb", tmp_path / "db", examples(rows)))
    options = {"minsize": 4, "mean_per_channel": [1.0, 2.0, 3.0], "std": 2.0, "label_type": 1, "num_labels": 3}
    normalised = (rgb[..., ::-1] - [1, 2, 3]) / 2

    images, labels = run("ImageInput", ["reader"], ["x", "y"], batch_size=2, crop=4, is_test=1, **options)
    np.testing.assert_array_equal(images, [normalised[1:5, 3:7]] * 2)
    assert labels.tolist() == [[1, 0, 1], [0, 1, 0]]

    seeded = core.DeviceOption(caffe2_pb2.CPU, random_seed=1)
    options |= {"batch_size": 200, "crop": 6, "mirror": 1, "device_option": seeded}
    images, _ = run("ImageInput", ["reader"], ["x", "y"], **options)
    crops = [normalised[:, left : left + 6][:, ::step] for left in range(5) for step in (1, -1)]
    assert {image.tobytes() for image in images} == {crop.astype(np.float32).tobytes() for crop in crops}


@pytest.mark.parametrize(
    ("options", "size"),
    [({"scale": 20}, (30, 20)), ({"scale": 20, "warp": 1}, (20, 20)), ({"minsize": 80}, (120, 80))],
)
def test_images_are_scaled_as_by_pillow_and_much_as_by_opencv(tmp_path, options, size):
    (found,) = batch(tmp_path, RAMPS, crop=18, is_test=1, **options)
    left, top = ((side - 18) // 2 for side in size)
    by_pillow = np.asarray(Image.fromarray(RAMPS).resize(size, Image.Resampling.BILINEAR))
    by_opencv = cv2.resize(RAMPS, size, interpolation=cv2.INTER_AREA)
    np.testing.assert_allclose(found, by_pillow[top : top + 18, left : left + 18], atol=1)
    np.testing.assert_allclose(found, by_opencv[top : top + 18, left : left + 18], atol=3)


def sides_seen(images):
    """The height and the width of the part of `RAMPS` that each crop shows."""
    rows, columns = images[:, 2:-2, 2:-2, 0] / 4, images[:, 2:-2, 2:-2, 1] / 2
    inner_to_whole = images.shape[1] / (images.shape[1] - 5)
    return np.ptp(rows, axis=(1, 2)) * inner_to_whole, np.ptp(columns, axis=(1, 2)) * inner_to_whole


def test_a_random_scale_stays_in_its_range(tmp_path):
    heights, widths = sides_seen(batch(tmp_path, RAMPS, batch_size=200, crop=20, scale=20, random_scale=[24, 48]))
    np.testing.assert_allclose(heights, widths, atol=2)
    assert (heights.min(), heights.max()) == pytest.approx((60 * 20 / 48, 60 * 20 / 24), abs=1.5)


def test_inception_crops_vary_in_area_and_proportions(tmp_path):
    heights, widths = sides_seen(batch(tmp_path, RAMPS, batch_size=300, crop=20, scale=20, scale_jitter_type=1))
    shares, proportions = heights * widths / (60 * 90), widths / heights
    assert 0.07 < shares.min() < 0.12 and 0.7 < shares.max() <= 1
    assert 0.7 < proportions.min() < 0.8 and 1.25 < proportions.max() < 1.42


@pytest.mark.parametrize("change", ["img_brightness", "img_saturation", "img_contrast"])
def test_each_colour_jitter_blends_with_its_own_grey(tmp_path, change):
    pixels = RAMPS[:8, 40:48]
    strengths = {"img_brightness": 0.0, "img_saturation": 0.0, "img_contrast": 0.0, change: 0.3}
    images = batch(tmp_path, pixels, batch_size=200, crop=8, minsize=8, color_jitter=1, **strengths)
    luma = pixels @ np.array([[0.114], [0.587], [0.299]])
    grey = {"img_brightness": 0.0, "img_saturation": luma, "img_contrast": luma.mean()}[change]
    factors = ((images - grey) * (pixels - grey)).sum(axis=(1, 2, 3)) / np.square(pixels - grey).sum()
    np.testing.assert_allclose(images, grey + factors[:, None, None, None] * (pixels - grey), atol=1e-2)
    assert (factors.min(), factors.max()) == pytest.approx((0.7, 1.3), abs=0.02)


def test_lighting_shifts_each_colour_as_a_whole_and_not_in_tests(tmp_path):
    pixels = RAMPS[:8, :8]
    options = {"batch_size": 50, "crop": 8, "minsize": 8, "color_lighting": 1, "color_lighting_std": 10.0}
    shifts = batch(tmp_path, pixels, **options) - pixels
    assert shifts.std(axis=(1, 2)).max() < 1e-3 < 0.5 < shifts.std()
    np.testing.assert_array_equal(batch(tmp_path, pixels, is_test=1, color_jitter=1, **options)[0], pixels)


@pytest.mark.parametrize("is_encoded", [False, True])
def test_a_datum_gives_its_pixels_and_label(tmp_path, is_encoded):
    pixels = RAMPS[:5, :5]
    data = cv2.imencode(".png", pixels)[1].tobytes() if is_encoded else pixels.transpose(2, 0, 1).tobytes()
    # The fields of Caffe's Datum: channels, height, width, label and encoded, then the data with its length.
    assert len(data) < 128
    datum = bytes([8, 3, 16, 5, 24, 5, 40, 7, 56, is_encoded, 34, len(data)]) + data
    db = write("leveldb", tmp_path / "db", [("0", datum)])
    options = {"batch_size": 1, "crop": 5, "minsize": 5, "is_test": 1, "use_caffe_datum": 1}
    images, labels = run("ImageInput", [], ["x", "y"], db=db, **options)
    np.testing.assert_array_equal(images[0], pixels)
    assert labels.tolist() == [7]
