import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

import thz_jax
from tests.quality.scan_variants import make_scans
from tests.support import convert_to_pixels
from tfds_thz.synthetic import SIZE_HW
from thz_jax.detectors.compact import CompactSettings
from thz_jax.inference.model_file import ModelCard
from thz_jax.inference.result import ScanResult
from thz_jax.metrics.operating_point import Calibration, OperatingPoint
from thz_jax.quality.drift_baseline import DriftBaseline
from thz_jax.quality.drift_monitor import DriftMonitor, DriftState

UNSEEN_SCANS = make_scans(100, seed=1)
RNG = np.random.default_rng(0)


@pytest.fixture(scope="module")
def card():
    calibration = Calibration(clean_scans=100, alarm_scores=np.linspace(0.3, 0.1, 100).tolist())
    return ModelCard(
        model=CompactSettings(),
        classes=("GA",),
        input_hw=SIZE_HW,
        step=1,
        trained_on=(),
        calibration={"fast": calibration},
        scanner=DriftBaseline.from_scans(make_scans(100, seed=0)),
    )


def make_result(pixels, score=0.2, window_xyxy=None):
    height, width = pixels.shape
    return ScanResult(
        boxes_xyxy=np.array([[0, 0, 9, 9.0]]),
        scores=np.array([score]),
        labels=np.array([0]),
        classes=("GA",),
        operating_point=OperatingPoint(),
        intensity_rule=2,
        size_hw=(height, width),
        window_xyxy=window_xyxy or (0, 0, width, height),
        pixels=pixels,
    )


def collect_warnings(monitor, results):
    """Returns (number of results added so far, message) for each warning that starts."""
    return [(count, message) for count, result in enumerate(results, start=1) for message in monitor.add_result(result)]


@pytest.mark.parametrize(
    ("apply_drift", "expected_description"),
    [
        (lambda scan: gaussian_filter(scan, 2) + scan - gaussian_filter(scan, 0.7), "focus"),
        (lambda scan: gaussian_filter(scan, 1), "focus"),
        (lambda scan: scan**0.7, "tone curve"),
        (lambda scan: scan**1.5, "tone curve"),
        (lambda scan: scan + RNG.normal(0, 40, scan.shape), "noise"),
    ],
)
def test_drift_warns_once_and_clears_after_recovery(card, apply_drift, expected_description):
    monitor = DriftMonitor(card, "fast")
    assert collect_warnings(monitor, map(make_result, UNSEEN_SCANS)) == []

    drifted_scans = [convert_to_pixels(apply_drift(scan.astype(float)).clip(0)) for scan in UNSEEN_SCANS[:60]]
    ((scan_count, message),) = collect_warnings(monitor, map(make_result, drifted_scans))
    assert 20 <= scan_count <= 50
    assert expected_description in message
    assert list(monitor.warnings) == ["scanner"]

    assert collect_warnings(monitor, map(make_result, UNSEEN_SCANS[:50])) == []
    assert monitor.warnings == {}


@pytest.mark.parametrize("sigma_px", [0.7, 1, 3])
def test_plain_blur_is_a_change_of_focus_although_it_removes_noise(card, sigma_px):
    """Like the public scans, and unlike the synthetic ones, these have speckle at every grey level."""
    rng = np.random.default_rng(0)
    fields = gaussian_filter(rng.normal(size=(110, *SIZE_HW)), (0, 5, 5))
    scans = [(120 + 60 * field / field.std() + rng.normal(0, 8, SIZE_HW)).clip(0) for field in fields]
    baseline = DriftBaseline.from_scans(map(convert_to_pixels, scans[:60]))
    blurred_scans = [convert_to_pixels(gaussian_filter(scan, sigma_px)) for scan in scans[60:]]
    statistics = dict(zip(baseline.gauges, baseline.compute_statistics(blurred_scans[0]), strict=True))
    assert max(statistics, key=lambda name: abs(statistics[name])) == "noise"
    monitor = DriftMonitor(card.model_copy(update={"scanner": baseline}), "fast")
    ((_, message),) = collect_warnings(monitor, map(make_result, blurred_scans))
    assert "a change of focus" in message


def test_restored_window_is_compared_with_the_new_card(card):
    blurred_scans = [convert_to_pixels(gaussian_filter(scan.astype(float), 1)) for scan in UNSEEN_SCANS]
    monitor = DriftMonitor(card, "fast", weights_crc32=1)
    collect_warnings(monitor, (make_result(scan, score=0.05) for scan in blurred_scans[:50]))
    state = DriftState.model_validate_json(monitor.get_state().model_dump_json())
    assert list(monitor.warnings) == ["scanner", "scores"]
    assert DriftMonitor(card, "fast", 1, state).warnings == monitor.warnings
    assert list(DriftMonitor(card, "fast", 2, state).warnings) == ["scanner"], "other weights give other scores"
    fine_tuned_card = card.model_copy(update={"scanner": DriftBaseline.from_scans(blurred_scans[50:])})
    assert DriftMonitor(fine_tuned_card, "fast", 2, state).warnings == {}


def test_outliers_borders_and_alarms_do_not_count_as_drift(card):
    outliers = [np.zeros(SIZE_HW, np.uint8), RNG.integers(0, 256, (3, 500), np.uint8), np.full((1, 1), 255, np.uint8)]
    results = []
    for index, scan in enumerate(UNSEEN_SCANS):
        if index % 5 == 0:
            results.append(make_result(outliers[index // 5 % 3]))
        else:
            results.append(make_result(scan, score=0.9 if index % 3 else 0.2))
    for scan in UNSEEN_SCANS[:60]:
        results.append(make_result(np.pad(scan, 40, constant_values=255), window_xyxy=(40, 40, 136, 232)))
    assert collect_warnings(DriftMonitor(card, "fast"), results) == []


@pytest.mark.parametrize(("score", "expected_direction"), [(0.05, "lower"), (0.4, "higher")])
def test_score_drift_warns_without_baseline(card, score, expected_direction):
    monitor = DriftMonitor(card.model_copy(update={"scanner": None}), "fast")
    results = [make_result(UNSEEN_SCANS[0])] * 50 + [make_result(UNSEEN_SCANS[0], score)] * 50
    ((scan_count, message),) = collect_warnings(monitor, results)
    assert scan_count == 76
    assert expected_direction in message


def test_trained_model_stores_baseline_of_its_scanner(run):
    card = thz_jax.load(run).card
    monitor = DriftMonitor(card.model_copy(update={"calibration": {}}), "accurate")
    assert collect_warnings(monitor, map(make_result, UNSEEN_SCANS[:60])) == []
    blurred_scans = [convert_to_pixels(gaussian_filter(scan, 2)) for scan in UNSEEN_SCANS[:50]]
    assert collect_warnings(monitor, map(make_result, blurred_scans))


def test_too_few_scans_give_no_baseline():
    assert DriftBaseline.from_scans(UNSEEN_SCANS[:5]) is None
