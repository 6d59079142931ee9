"""The checks of `calibrate` and `combine` that need no trained model."""

from types import SimpleNamespace

import numpy as np
import pytest

import thz_jax
from tfds_thz import InputError
from thz_jax.api import calibration as calibration_api
from thz_jax.api.ensemble import _inherit_statistics
from thz_jax.evaluation.calibration_checks import describe_drift, find_harmful_outliers
from thz_jax.inference.model_file import ModelCard
from thz_jax.metrics.operating_point import Calibration
from thz_jax.quality.drift_baseline import DriftBaseline, DriftStatistic

OLD_THRESHOLD = 0.42
THREATS = Calibration(threat_scans=113, hit_scores=np.linspace(0.87, 0.3, 105).tolist())
EMPTY_SCORES = np.linspace(0.1, 0.3, 58).tolist()
DRIFT_CARD = SimpleNamespace(scanner=DriftBaseline(gauges={"focus": DriftStatistic(weights=(1,), zero=0, limit=4)}))


def find_outliers(scores, max_pfa=0.02):
    calibration = THREATS.with_empty_scans(np.array(scores))
    score_by_scan = {f"{index}.png": score for index, score in enumerate(scores)}
    return find_harmful_outliers(calibration, max_pfa, OLD_THRESHOLD, score_by_scan)


@pytest.mark.parametrize("empty_scores", [EMPTY_SCORES, [-np.inf] * 58, EMPTY_SCORES[::6]])
def test_carriers_among_empty_scans_are_named(empty_scores):
    assert find_outliers([0.75, 0.8, *empty_scores]) == ["1.png", "0.png"]


def test_many_carriers_do_not_mask_each_other():
    assert len(find_outliers([*np.linspace(0.7, 0.85, 15), *EMPTY_SCORES])) == 15


def test_outliers_within_limit_are_accepted():
    assert find_outliers([0.8, 0.3, *EMPTY_SCORES]) == []
    assert find_outliers([0.8, 0.75, *EMPTY_SCORES], max_pfa=0.05) == []


def test_outliers_are_accepted_if_loss_is_not_significant():
    low_scores = np.linspace(0.1, 0.15, 58).tolist()
    assert find_outliers([0.8, 0.44, *low_scores]) == []  # 4 threats lost
    assert find_outliers([0.8, 0.46, *low_scores]) == ["0.png", "1.png"]  # 8


@pytest.mark.parametrize("extra_scores", [[], [0.99]])
def test_threshold_may_rise_with_bulk_of_scores(extra_scores):
    assert find_outliers([*extra_scores, *np.linspace(0.3, 0.6, 60)]) == []


def describe_drift_of(values):
    return describe_drift(
        DRIFT_CARD, {f"{index}.png": np.array([value]) for index, value in enumerate(values)}, "scans"
    )


def test_drift_is_detected_in_any_window_and_in_few_scans():
    message = describe_drift_of([0] * 100 + [-6] * 30 + [0] * 100)
    assert message.startswith("30 of the 230 scans show scanner drift")
    assert "100.png, 101.png, 102.png, 103.png, 104.png and 25 more" in message
    assert describe_drift_of([6] * 10).startswith("10 of the 10")


def test_isolated_unusual_scans_are_not_drift():
    assert not describe_drift_of([0, 3, 9] * 40)
    assert not describe_drift(SimpleNamespace(scanner=None), {"a.png": np.empty(0)}, "scans")


def test_file_that_appears_while_saving_is_kept(tmp_path, monkeypatch):
    output_path = tmp_path / "new.safetensors"

    def save_and_compete(path, card, variables):
        path.write_text("ours")
        output_path.write_text("theirs")

    monkeypatch.setattr(calibration_api, "save_model", save_and_compete)
    with pytest.raises(InputError, match="never overwritten"):
        calibration_api.save_new_model(output_path, None, None)
    assert [(path, path.read_text()) for path in tmp_path.iterdir()] == [(output_path, "theirs")]


@pytest.mark.parametrize("weights", [np.ones((2, 1)), np.float32(1), ["a", "b"], "21", np.ones(3)])
def test_invalid_weights_are_rejected(weights, tmp_path):
    with pytest.raises(InputError, match="weights"):
        thz_jax.combine_models(["shipped", "shipped_fast"], tmp_path / "new.safetensors", weights=weights)


def test_ensemble_inherits_first_statistics_and_most_views():
    unfinished = ModelCard.model_construct(views=("front",))
    fitted = ModelCard.model_construct(views=1, suitability="limits", scanner="baseline")
    two_views = ModelCard.model_construct(views=("front", "back"), suitability="other limits")
    card = _inherit_statistics(unfinished, [unfinished, fitted, two_views])
    assert (card.suitability, card.scanner, card.views) == ("limits", "baseline", ("front", "back"))
