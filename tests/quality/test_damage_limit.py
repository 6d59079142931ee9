"""How input validation uses the damage network. A fake network keeps these tests independent of the shipped weights."""

import re

import numpy as np
import pytest

from tests.quality.scan_variants import make_scans, resize_scan
from tfds_thz.synthetic import SIZE_HW
from thz_jax.inference.preprocessing import apply_damage_limit, preprocess_image
from thz_jax.quality import damage_network
from thz_jax.quality.damage_limit import NETWORK_VERSION, DamageLimit, DamagePeak
from thz_jax.quality.input_validation import InputValidator

TRAIN_SCANS = make_scans(30, seed=1)
(SCAN,) = make_scans(1, seed=2)


class FakeDamageNetwork:
    """Returns `score` from `compute_score`, and `threshold` from `fit_threshold`."""

    def __init__(self):
        self.score = -3.0
        self.threshold = -1.0
        self.valid_scores = None

    def compute_score(self, pixels, canvas_hw):
        return self.score

    def fit_threshold(self, valid_scores):
        self.valid_scores = valid_scores
        return self.threshold


@pytest.fixture
def network(monkeypatch):
    fake_network = FakeDamageNetwork()
    monkeypatch.setattr(damage_network, "load_damage_network", lambda: fake_network)
    return fake_network


@pytest.fixture
def validator(network):
    return InputValidator.from_scans([*TRAIN_SCANS, np.zeros_like(SCAN)], SIZE_HW)


def get_cause(scan, validator, scan_size_hw=None):
    """Returns the cause if the network's peak is at row 84 and column 28 of its input."""
    network_input = preprocess_image(scan, validator, SIZE_HW, scan_size_hw=scan_size_hw)
    peak = DamagePeak(damage_network.load_damage_network().score, position_xy=np.array([28, 84]))
    return apply_damage_limit(network_input, peak, validator.damage_threshold).cause


def test_threshold_is_fitted_on_non_blank_scans_and_stored_with_network_version(network, validator):
    assert network.valid_scores == [-3.0] * len(TRAIN_SCANS)
    stored_validator = InputValidator.model_validate_json(validator.model_dump_json())
    assert stored_validator.damage == DamageLimit(network_version=NETWORK_VERSION, threshold=-1.0)
    assert stored_validator.warning_message == ""


@pytest.mark.parametrize(
    ("image", "scan_size_hw", "expected_position"),
    [
        (SCAN, None, "row 84, column 28"),
        (resize_scan(SCAN, 384, 192), (384, 192), "row 168, column 56"),
        (np.pad(SCAN, ((100, 5), (50, 5)), constant_values=255), None, "row 184, column 78"),
    ],
    ids=["native", "upscaled", "bordered"],
)
def test_score_above_threshold_is_located_in_source_pixels(network, validator, image, scan_size_hw, expected_position):
    network.score = -1.0
    assert get_cause(image, validator, scan_size_hw) == ""
    network.score = -0.9
    cause = get_cause(image, validator, scan_size_hw)
    assert re.fullmatch(f"the image is corrupt near {expected_position}: local damage.*", cause)


def test_threshold_of_zero_applies(network, validator):
    network.score = 0.1
    limit = DamageLimit(network_version=NETWORK_VERSION, threshold=0)
    assert "local damage" in get_cause(SCAN, validator.model_copy(update={"damage": limit}))


def test_other_failed_check_keeps_its_cause(network, validator):
    network.score = 100
    assert get_cause(np.zeros_like(SCAN), validator) == "the image is blank"


def test_nan_score_is_invalid(network, validator):
    network.score = np.nan
    assert "local damage" in get_cause(SCAN, validator)


def test_network_does_not_read_a_thin_border(validator):
    image = np.pad(SCAN, ((0, 2), (1, 0)))
    network_input = preprocess_image(image, validator, SIZE_HW, scan_size_hw=image.shape)
    assert (network_input.cause, network_input.window_xyxy.tolist()) == ("", [0, 0, 97, 194])
    assert network_input.region_xyxy[3] == round(192 * 192 / 194)


def test_scan_with_dropped_rows_is_not_stretched_for_a_second_attempt(validator):
    for row in range(40, 160, 10):
        image = np.delete(SCAN, np.s_[row : row + 12], axis=0)
        network_input = preprocess_image(image, validator, SIZE_HW, scan_size_hw=image.shape)
        assert np.array_equal(network_input.images.pixels[:180], image)


def test_model_of_unsupported_scanner_runs_without_network_and_warns(network):
    network.threshold = None
    validator = InputValidator.from_scans(TRAIN_SCANS, SIZE_HW)
    network.score = 100
    assert get_cause(SCAN, validator) == ""
    assert "runs without the damage network" in validator.warning_message


@pytest.mark.parametrize(
    "limit", [None, DamageLimit(network_version=NETWORK_VERSION + 1, threshold=-1)], ids=["none", "other"]
)
def test_model_without_threshold_for_these_weights_runs_without_network_and_warns(network, validator, limit):
    stored_validator = validator.model_copy(update={"damage": limit})
    network.score = 100
    assert get_cause(SCAN, stored_validator) == ""
    assert re.search("no threshold for this release's damage network.*--source", stored_validator.warning_message)
