"""The model sees what a person would."""

from contextlib import nullcontext

import cv2
import numpy as np
import pytest
from PIL import Image

from input_pipeline.errors import DataError
from input_pipeline.images import decoding
from input_pipeline.images.colors import AS_PYTORCH, DEFAULT, Colors, extent
from input_pipeline.images.crops import CenterCrop, RandomCrop
from input_pipeline.loading import survey
from input_pipeline.manifest import Split
from tests.support import data

INK = np.eye(16, dtype=bool)


def decoded(content, colors=DEFAULT):
    ((_, pixels),) = decoding.whole([content], True, colors)
    return pixels.astype(int)


def contrast(pixels):
    return np.abs(pixels[INK].mean(0) - pixels[~INK].mean(0)).max()


@pytest.mark.parametrize("ink", [(0, 0, 0), (255, 255, 255), (128, 128, 128), (250, 250, 210)])
@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF"])
def test_ink_on_transparency_stays_visible_whatever_its_colour(ink, kind):
    image = Image.new("RGBA", (16, 16), ink)
    image.putalpha(Image.fromarray(INK).convert("L"))
    content = data.encoded(image, kind, lossless=True, exact=True)
    assert contrast(decoded(content)) > 100
    assert contrast(decoded(content, AS_PYTORCH)) == 0


@pytest.mark.parametrize("mode", ["L", "P", "RGB"])
def test_so_it_does_where_one_colour_stands_for_transparency(mode):
    image = Image.fromarray(np.uint8(INK)).convert(mode)
    assert contrast(decoded(data.encoded(image, "PNG", transparency=image.getpixel((1, 0))))) > 200


@pytest.mark.parametrize(
    ("suffix", "kind", "channels", "offset", "scale"),
    [
        ("png", "u2", 1, 32768, 1),
        ("png", "u2", 3, 1024, 1),
        ("tif", "i2", 1, 0, 1),
        ("tif", "f4", 1, 0, 1e-4),
    ],
)
def test_60_hounsfield_units_survive_and_all_images_have_one_scale(
    suffix, kind, channels, offset, scale, tmp_path
):
    names = [f"{n}.{suffix}" for n in range(60)]
    for n, name in enumerate(names):
        units = np.where(INK, 50 + 60 * (n % 2), -1000) + 20_000 * (n == 7) * INK  # One has metal.
        values = np.dstack([offset + scale * units] * channels).astype(kind)
        cv2.imwrite(str(tmp_path / name), values)
    colors = Colors(pixel_range=survey.pixel_range(Split.of_files(tmp_path, names, 0)))
    assert colors.pixel_range == pytest.approx((offset - 1000 * scale, offset + 110 * scale))
    tissues = [decoded((tmp_path / name).read_bytes(), colors)[0, 0].tolist() for name in names[:2]]
    assert tissues == [[241] * 3, [255] * 3]


@pytest.mark.parametrize(
    ("kind", "low", "high", "is_refused"),
    [
        ("f4", 0, 1, True),
        ("u2", 30_000, 36_000, True),
        ("u2", 10, 14, False),
        ("u2", 0, 9e3, False),
    ],
)
def test_images_on_another_scale_are_refused_and_dark_frames_are_not(
    kind, low, high, is_refused, tmp_path
):
    cv2.imwrite(str(tmp_path / "a.tif"), np.where(INK, high, low).astype(kind))
    split = Split.of_files(tmp_path, ["a.tif"], 0)
    with pytest.raises(DataError, match="would be blank") if is_refused else nullcontext():
        survey.require_visible(split, (100, 2600))


def test_a_window_may_cut_off_bright_spots_but_not_a_whole_picture(tmp_path):
    split, values = Split.of_files(tmp_path, ["a.tif"], 0), np.linspace(0, 1, 256, dtype="f4")
    cv2.imwrite(str(tmp_path / "a.tif"), values.reshape(16, 16) + np.float32(900 * INK))
    survey.require_visible(split, (0, 1))
    cv2.imwrite(str(tmp_path / "a.tif"), 900 * values.reshape(16, 16))
    with pytest.raises(DataError, match="would be blank"):
        survey.require_visible(split, (0, 1))


def test_a_training_set_on_two_scales_is_refused(tmp_path):
    names = [f"{n}.tif" for n in range(8)]
    for n, name in enumerate(names):
        cv2.imwrite(str(tmp_path / name), np.uint16(2600 * INK) if n % 2 else np.float32(INK))
    with pytest.raises(DataError, match=r"0\.tif, whose values are 0 to 1, would be blank"):
        survey.pixel_range(Split.of_files(tmp_path, names, 0))


def test_without_a_range_a_dark_deep_image_is_scaled_by_its_own():
    content = data.encoded(Image.fromarray(np.uint16(200 * INK)), "PNG")
    assert (contrast(decoded(content)), contrast(decoded(content, AS_PYTORCH))) == (255, 0)


@pytest.mark.parametrize("shape", [(20, 80), (80, 20)])
def test_an_elongated_image_is_seen_whole_and_an_ordinary_one_as_before(shape):
    image, draws = (
        data.picture(0, size=shape),
        np.random.default_rng(0).random((99, RandomCrop.DRAWS)),
    )
    found = CenterCrop(16, 18, whole_above_aspect=1.8).of(np.asarray(image))
    assert np.abs(found - np.asarray(image.resize((16, 16), Image.BILINEAR), int)).max() <= 1
    crop, sizes = RandomCrop(16, whole_above_aspect=1.8), np.tile(shape, (99, 1))
    windows, _ = crop.choose(sizes, draws)
    assert (windows[:, 2:] >= 0.9 * sizes).all()
    assert (windows[:, :2] + windows[:, 2:] <= sizes).all()
    sizes = np.tile((90, 160), (99, 1))
    np.testing.assert_array_equal(
        crop.choose(sizes, draws)[0], RandomCrop(16).choose(sizes, draws)[0]
    )


def test_a_mark_for_no_data_or_a_hot_pixel_is_no_part_of_the_range_and_a_small_spot_is():
    values = np.tile(np.linspace(0, 1, 256, dtype="f4"), (256, 1))
    values[:16], values[100, 100] = -9999, 500
    assert extent(values) == (0, 1)
    values[50:57, 50:57] = 30
    assert extent(values) == (0, 30)
