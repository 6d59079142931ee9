"""The size check: a model whose training scans had one size accepts only that size and the stated one."""

import numpy as np
import pytest

from tests.quality.scan_variants import fill_region, make_scans, resize_scan, round_trip_jpeg
from tfds_thz.synthetic import SIZE_HW
from thz_jax.inference.preprocessing import preprocess_image
from thz_jax.quality.input_validation import InputValidator

TRAIN_SCANS = make_scans(40, seed=1)
(SCAN,) = make_scans(1, seed=2)
PADDING = ((13, 50), (37, 20))


def fit_validator(scans):
    """Fits a validator without the damage network, so that these tests do not depend on its weights."""
    return InputValidator.from_scans(scans, SIZE_HW).model_copy(update={"damage": None})


VALIDATOR = fit_validator(TRAIN_SCANS)


def preprocess(scan, scan_size_hw=None, validator=VALIDATOR):
    network_input = preprocess_image(np.ascontiguousarray(scan), validator, SIZE_HW, scan_size_hw=scan_size_hw)
    assert bool(network_input.is_suitable) == (not network_input.cause)
    return network_input


def drop_lines(scan, line_count, axis):
    return np.delete(scan, np.s_[40 : 40 + line_count], axis)


@pytest.mark.parametrize("size_hw", [(191, 96), (192, 95), (193, 96), (144, 72), (384, 192)])
def test_other_size_is_valid_only_if_stated(size_hw):
    scan = resize_scan(SCAN, *size_hw)
    cause = preprocess(scan).cause
    assert "expected 192x96" in cause
    assert "--scan-size={}x{}".format(*size_hw) in cause
    assert preprocess(scan, size_hw).cause == ""


def test_stated_size_adds_only_that_size():
    upscaled = resize_scan(SCAN, 384, 192)
    assert preprocess(SCAN, (384, 192)).cause == ""
    assert "383x192 pixels (height x width), expected 192x96 or 384x192" in preprocess(upscaled[1:], (384, 192)).cause


def test_stated_size_does_not_disable_content_checks():
    cause = preprocess(fill_region(resize_scan(SCAN, 384, 192), np.s_[:, 90:100], 0), (384, 192)).cause
    assert "corrupt near column" in cause
    assert "--scan-size" not in cause


@pytest.mark.parametrize("level", [0, 114, 255])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("line_count", [1, 6])
def test_blank_border_does_not_hide_dropped_lines(level, axis, line_count):
    assert "--scan-size" in preprocess(np.pad(drop_lines(SCAN, line_count, axis), PADDING, constant_values=level)).cause


def test_border_along_one_axis_does_not_hide_dropped_lines_along_the_other():
    assert "--scan-size" in preprocess(np.pad(drop_lines(SCAN, 1, axis=0), ((0, 0), (48, 48)))).cause


@pytest.mark.parametrize("border_px", [1, 4])
def test_narrow_border_is_cropped_and_not_resampled(border_px):
    network_input = preprocess(np.pad(SCAN, border_px))
    assert network_input.cause == ""
    assert np.array_equal(network_input.images.pixels, SCAN)


def test_faint_outer_columns_of_scan_are_not_mistaken_for_border():
    scan = fill_region(fill_region(SCAN, np.s_[:, :2], 10), np.s_[:, 2:8], 30)
    assert VALIDATOR.framing.find_exact_window(np.pad(scan, PADDING), SIZE_HW).tolist() == [13, 37]


def test_jpeg_ringing_in_border_is_cropped():
    network_input = preprocess(round_trip_jpeg(np.pad(SCAN, PADDING, constant_values=255)))
    assert network_input.cause == ""
    assert network_input.window_xyxy.tolist() == [37, 13, 37 + 96, 13 + 192]


def test_resized_scan_with_border_is_cropped_for_detection_and_valid_only_if_stated():
    image = np.pad(resize_scan(SCAN, 384, 192), PADDING, constant_values=255)
    for scan_size_hw, expected_suitable in ((None, False), ((384, 192), True), (image.shape, True)):
        network_input = preprocess(image, scan_size_hw)
        assert network_input.is_suitable == expected_suitable
        if scan_size_hw != image.shape:
            assert network_input.window_xyxy.tolist() == [37, 13, 37 + 192, 13 + 384]


def test_corruption_inside_border_is_located_in_source_pixels():
    cause = preprocess(np.pad(fill_region(SCAN, np.s_[:, 45], 0), PADDING, constant_values=255)).cause
    assert any(f"corrupt near column {37 + 45 + offset}:" in cause for offset in (0, 1))
    assert "--scan-size" not in cause


def test_model_trained_on_several_sizes_checks_only_a_stated_size():
    validator = fit_validator([*TRAIN_SCANS, resize_scan(TRAIN_SCANS[0], 384, 192)])
    scan = resize_scan(SCAN, 288, 144)
    assert preprocess(scan, validator=validator).cause == ""
    assert "expected 384x192" in preprocess(scan, (384, 192), validator).cause


def test_default_limits_check_only_a_stated_size():
    validator = InputValidator.from_defaults(SIZE_HW)
    assert preprocess(SCAN[1:], validator=validator).cause == ""
    assert "expected 192x96" in preprocess(SCAN[1:], SIZE_HW, validator).cause
