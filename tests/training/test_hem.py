from types import SimpleNamespace

import numpy as np
import pytest

from tests.support import make_detections, make_record, make_tiny_settings
from thz_jax.data.sampling import CropSample
from thz_jax.data.scans import ScanSet
from thz_jax.training import hem
from thz_jax.training.loop_state import LoopState, StepSchedule
from thz_jax.training.trainer import Trainer

LOSSES = [0.5, 9.0, 0.1, 0.7, 3.0, 3.0, 0.2, 0.1, 0.6, 0.8, 0.9]
RANKING = hem.rank_scans("kjihgfedcba", LOSSES)


def test_ranking_breaks_ties_by_id():
    assert RANKING == [1, 5, 4, 10, 9, 3, 8, 0, 6, 7, 2]


def test_hem_a_duplicates_hardest_tenth_rounded_up():
    assert hem.build_mined_indices(RANKING, 0.1, exchange=False) == [0, 1, 1, 2, 3, 4, 5, 5, 6, 7, 8, 9, 10]


def test_hem_e_replaces_easiest_scans_with_hardest():
    assert hem.build_mined_indices(RANKING, 0.1, exchange=True) == [0, 1, 1, 3, 4, 5, 5, 6, 8, 9, 10]


def test_unranked_scans_are_neither_duplicated_nor_dropped():
    assert len(hem.sample_scan_indices(11, 0.4)) == 5
    assert hem.sample_scan_indices(11, 1) == list(range(11))
    ranking = hem.insert_unranked_scans([9, 1, 4, 7, 2], 11)
    assert hem.build_mined_indices(ranking, 0.1, exchange=True) == [0, 1, 1, 3, 4, 5, 6, 8, 9, 9, 10]


@pytest.mark.parametrize(("scan_count", "ratio", "expected"), [(2555, 0.1, 256), (100, 0.07, 7), (5, 0, 0)])
def test_hard_scan_count_rounds_up_without_floating_point_error(scan_count, ratio, expected):
    assert hem.count_hard_scans(scan_count, ratio) == expected


def test_zero_ratio_leaves_training_set_unchanged():
    assert hem.build_mined_indices(RANKING, 0, exchange=True) == list(range(11))


@pytest.mark.parametrize(
    ("mean_losses", "patience", "expected"),
    [([5], 1, True), ([5, 4], 1, True), ([5, 5], 1, False), ([5, 6], 2, True), ([5, 7, 6], 2, False)],
)
def test_loss_is_improving_within_patience(mean_losses, patience, expected):
    assert hem.is_loss_improving(mean_losses, patience) == expected


def test_error_regions_are_false_alarms_and_misses():
    record = make_record((0, 0, 0, 20, 20), (1, 40, 100, 60, 140))
    detections = make_detections((0, 0.9, 0, 0, 20, 20), (1, 0.3, 70, 10, 90, 30), (0, 0.2, 70, 10, 90, 30))
    regions = hem.find_error_regions(7, record, detections)
    assert regions == [(0.3, CropSample(7, 0.8, 0.1)), (0.5, CropSample(7, 0.5, 0.6))]
    assert hem.select_hard_regions(regions, scan_count=1) == [CropSample(7, 0.5, 0.6)]


def test_detection_on_carrier_is_not_mined_as_false_alarm():
    detections = make_detections((1, 0.3, 70, 10, 90, 30))

    def find_regions(record):
        return hem.find_error_regions(7, record, detections, only_if_empty=True)

    assert find_regions(make_record(id="S_N_F1_GA_F_W_front_1")) == [(0.3, CropSample(7, 0.8, 0.1))]
    assert find_regions(make_record(id="S_P_F1_GA_F_W_front_1")) == []
    assert find_regions(make_record((0, 40, 100, 60, 140))) == [(0.5, CropSample(7, 0.5, 0.6))]


@pytest.mark.parametrize(("stored_fields", "expected_intensities"), [({"knows_carriers": True}, {50}), ({}, {50, 90})])
def test_backgrounds_are_empty_scans_except_in_resumed_format_4_run(stored_fields, expected_intensities):
    records = [
        make_record(id="S_N_F1_GA_F_W_front_1"),
        make_record(id="S_P_F1_GA_F_W_front_2"),
        make_record((0, 40, 90, 60, 110), id="annotated"),
    ]
    intensity_by_id = {record.id: intensity for record, intensity in zip(records, (50, 90, 200), strict=True)}

    def read_pixels(record):
        return np.full(record.size_hw, intensity_by_id[record.id], np.uint8)

    trainer = object.__new__(Trainer)  # the constructor would compile a network
    trainer.settings = make_tiny_settings("unused", augment__graft=1, train__batch_size=32)
    trainer.train_scans = ScanSet(records, read_pixels, (200, 100))
    trainer.schedule = StepSchedule(trainer.settings, 3)
    trainer.sharding = SimpleNamespace(local_rows=range(32))
    trainer.loop_state = LoopState.from_record({"format_version": 4, "scans": [0, 1, 2], **stored_fields})
    backgrounds = trainer.make_phase_batches()[0].examples.background
    assert set(backgrounds.max(axis=(-2, -1)).ravel()) == expected_intensities


@pytest.mark.parametrize(
    ("overrides", "expected_steps"),
    [
        ({}, 72 + 2 * 10),
        ({"hem__mode": "exchange"}, 72 + 2 * 9),
        ({"hem__mode": "off"}, 72),
        ({"train__max_steps": 3}, 9),
    ],
)
def test_total_steps_cover_all_phases(overrides, expected_steps):
    assert StepSchedule(make_tiny_settings("unused", **overrides), 36).total_steps == expected_steps
