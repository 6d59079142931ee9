import jax
import numpy as np
import pytest

from tests.quality.scan_variants import SUITABLE_VARIANTS, UNSUITABLE_VARIANTS, fill_region, make_scans, resize_scan
from tests.support import convert_to_pixels
from tfds_thz import InputError
from tfds_thz.scans.intensity import normalize_intensity_in_graph
from tfds_thz.synthetic import SIZE_HW
from thz_jax.data.letterbox import resize_to_fit
from thz_jax.inference.export import _get_top_k_ascending
from thz_jax.inference.preprocessing import preprocess_image, preprocess_without_size_check
from thz_jax.quality.input_validation import InputValidator

TRAIN_SCANS = make_scans(120, seed=1)
UNSEEN_SCANS = make_scans(200, seed=2)
FITTED_VALIDATOR = InputValidator.from_scans(TRAIN_SCANS, SIZE_HW)


def get_cause(scan, validator=FITTED_VALIDATOR, canvas_hw=SIZE_HW):
    """Returns the cause from the checks on content. test_scan_size.py covers the size check."""
    return preprocess_image(np.ascontiguousarray(scan), validator, canvas_hw, scan_size_hw=scan.shape).cause


@pytest.mark.parametrize("variant", SUITABLE_VARIANTS)
def test_unseen_scans_are_accepted(variant):
    assert sum(bool(get_cause(SUITABLE_VARIANTS[variant](scan))) for scan in UNSEEN_SCANS) <= 1


@pytest.mark.parametrize("variant", UNSUITABLE_VARIANTS)
def test_out_of_distribution_images_are_rejected(variant):
    assert all(get_cause(UNSUITABLE_VARIANTS[variant](scan)) for scan in UNSEEN_SCANS[:6])


def test_upside_down_scan_is_rejected_even_if_all_other_checks_pass():
    validator = FITTED_VALIDATOR.model_copy(update={"damage": None})
    limits = dict.fromkeys(validator.limits, (1000000000.0,)) | {"upside_down": validator.limits["upside_down"]}
    validator = validator.model_copy(update={"limits": limits})
    for scan in UNSEEN_SCANS[:30]:
        assert get_cause(scan, validator) == ""
        assert get_cause(scan[::-1], validator) == "the image is upside down"


def test_limits_follow_training_scans():
    def rotate_and_invert(scan):
        return 255 - np.rot90(scan)

    canvas_hw = SIZE_HW[::-1]
    validator = InputValidator.from_scans(map(rotate_and_invert, TRAIN_SCANS[:40]), canvas_hw)
    for scan in UNSEEN_SCANS[:20]:
        assert not get_cause(rotate_and_invert(scan), validator, canvas_hw)
        assert get_cause(np.rot90(scan), validator, canvas_hw)


def test_required_resolution_is_network_input_size():
    canvas_hw = (96, 48)
    validator = InputValidator.from_scans(TRAIN_SCANS, canvas_hw)
    assert not get_cause(resize_to_fit(UNSEEN_SCANS[0], canvas_hw), validator, canvas_hw)
    assert get_cause(resize_to_fit(UNSEEN_SCANS[0], (48, 24)), validator, canvas_hw)


def test_blank_training_scans_are_ignored():
    blank = np.zeros(SIZE_HW, np.uint8)
    assert InputValidator.from_scans([blank, *TRAIN_SCANS, blank], SIZE_HW) == FITTED_VALIDATOR
    assert get_cause(blank, InputValidator.from_scans([blank] * 3, SIZE_HW)) == "the image is blank"


@pytest.mark.parametrize("level", [0, 114, 255])
@pytest.mark.parametrize("padding", [((0, 0), (48, 48)), ((30, 70), (100, 5)), ((0, 200), (0, 0))])
def test_blank_border_is_cropped(padding, level):
    (top, _), (left, _) = padding
    for scan in UNSEEN_SCANS[:6]:
        network_input = preprocess_image(np.pad(scan, padding, constant_values=level), FITTED_VALIDATOR, SIZE_HW)
        assert network_input.cause == ""
        assert network_input.window_xyxy.tolist() == [left, top, left + 96, top + 192]
        assert np.array_equal(network_input.images.pixels, scan)


def test_black_border_around_black_background_is_cropped():
    def blacken_background(scan):
        return np.pad(np.where(scan > 40, scan, 0), ((20, 0), (10, 10)))

    canvas_hw = (212, 116)
    validator = InputValidator.from_scans(map(blacken_background, TRAIN_SCANS), canvas_hw)
    for scan in map(blacken_background, UNSEEN_SCANS[:6]):
        network_input = preprocess_image(np.pad(scan, 90), validator, canvas_hw)
        assert not network_input.cause
        assert network_input.images.pixels.sum() == scan.sum(), "the crop must contain the whole person, unscaled"
        np.testing.assert_allclose(network_input.window_xyxy, (90, 90, 206, 302), atol=8)


@pytest.mark.parametrize("variant", ["black", "white", "noise", "rotated", "truncated", "truncated_black_fill"])
def test_default_limits_reject_severe_faults(variant):
    valid_scan = UNSEEN_SCANS[0]
    invalid_scan = valid_scan[:100] if variant == "truncated" else UNSUITABLE_VARIANTS[variant](valid_scan)
    assert get_cause(invalid_scan, InputValidator.from_defaults(SIZE_HW))
    for canvas_hw in (SIZE_HW, (64, 64)):
        assert not get_cause(valid_scan, InputValidator.from_defaults(canvas_hw), canvas_hw)


def test_serialized_validator_is_too_small_to_contain_an_image():
    serialized = FITTED_VALIDATOR.model_dump_json()
    assert np.shape(FITTED_VALIDATOR.layout.directions) == (6, 16 * 8)
    assert len(serialized) < 10_000
    assert InputValidator.model_validate_json(serialized) == FITTED_VALIDATOR


def test_jitted_preprocessing_matches_numpy():
    @jax.jit
    def preprocess_jitted(scan):
        pixels, _ = normalize_intensity_in_graph(scan, 2, _get_top_k_ascending)
        network_input = preprocess_without_size_check(pixels, FITTED_VALIDATOR, SIZE_HW)
        return network_input.images, network_input.window_xyxy, network_input.is_suitable

    hot_pixel_scan = np.pad(UNSEEN_SCANS[3] // 2, ((24, 24), (12, 12)), constant_values=0)
    hot_pixel_scan[100, 60] = 255
    transforms = (*SUITABLE_VARIANTS.values(), *UNSUITABLE_VARIANTS.values())
    scans = [hot_pixel_scan, *(resize_scan(transform(UNSEEN_SCANS[1]), 240, 120) for transform in transforms)]
    small_scan = resize_scan(UNSEEN_SCANS[2], 160, 80)
    scans += [np.pad(small_scan, ((70, 10), (5, 35)), constant_values=level) for level in (0, 255)]

    covered_cases = set()
    for scan in scans:
        expected = preprocess_image(convert_to_pixels(scan), FITTED_VALIDATOR, SIZE_HW, scan_size_hw=scan.shape)
        images, window_xyxy, is_suitable = preprocess_jitted(scan)
        assert bool(is_suitable) == (not expected.cause)
        np.testing.assert_array_equal(window_xyxy, expected.window_xyxy)
        np.testing.assert_allclose(images.pixels, expected.images.pixels, atol=1)
        is_uncropped = window_xyxy.tolist() == [0, 0, 120, 240]
        covered_cases.add((bool(is_suitable), is_uncropped))
    assert covered_cases == {(True, True), (True, False), (False, True)}


@pytest.mark.parametrize("rule", [1, 2])
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
def test_jitted_intensity_normalization_matches_numpy(rule, dtype):
    normalize_jitted = jax.jit(lambda scan: normalize_intensity_in_graph(scan, rule, _get_top_k_ascending))
    scan = UNSEEN_SCANS[1] / {"uint8": 2.3, "uint16": 0.0623, "float32": 1e3}[dtype]
    variants = [scan, fill_region(scan, np.s_[5, 5], 2 * scan.max()), scan * 0, scan / scan.max() * 5]
    if dtype == "float32":
        variants += [scan - 0.01, scan - 0.2]
        variants += [fill_region(scan, np.s_[:, 40], np.nan), fill_region(scan, np.s_[9, 9], np.inf)]
    for variant in variants:
        raw_scan = variant.astype(dtype)
        levels, is_readable = normalize_jitted(raw_scan)
        if is_readable:
            difference = np.abs(levels - convert_to_pixels(raw_scan, rule))
            assert difference.max() <= 1, "a half may be rounded in the other direction"
            assert difference.mean() < 0.01
        else:
            with pytest.raises(InputError):
                convert_to_pixels(raw_scan, rule)


@pytest.mark.parametrize("size_hw", [(1, 1), (1, 500), (500, 2), (30, 20)])
def test_degenerate_image_sizes_are_rejected_with_a_cause(size_hw):
    image = np.random.default_rng(0).integers(0, 256, size_hw, np.uint8)
    assert get_cause(image)
    assert get_cause(image, canvas_hw=(16, 16))
