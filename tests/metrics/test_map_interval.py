"""The interval of mAP averages over a fixed set of classes, and covers the population's mAP."""

import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from tests.support import make_detections, make_record
from thz_jax.metrics.aggregate import compute_metrics
from thz_jax.metrics.bootstrap import bootstrap_subjects_and_seeds

BOX = (0, 0, 10, 10)
CLASSES = ("common", "rare", "absent", "MD")


def make_metrics(detects_rare_object):
    """Returns metrics on 30 detected common objects, one rare object, and one missed MD."""
    records = [make_record((0, *BOX))] * 30 + [make_record((1, *BOX)), make_record((3, *BOX))]
    rare_detections = make_detections((1, 0.9, *BOX)) if detects_rare_object else make_detections()
    detections = [make_detections((0, 0.9, *BOX))] * 30 + [rare_detections, make_detections()]
    return compute_metrics(records, detections, CLASSES)


@pytest.mark.parametrize(("name", "expected"), [("map", 1 / 3), ("map_without_md", 1 / 2)])
def test_resample_without_rare_class_does_not_inflate_map(name, expected):
    estimate = make_metrics(detects_rare_object=False).estimates[name]
    assert estimate.value == pytest.approx(expected)
    assert estimate.resampled == pytest.approx(expected)
    assert estimate.interval == pytest.approx((expected * 30 / 30.75, expected))


def test_paired_difference_keeps_rare_class():
    difference = make_metrics(True).estimates["map"] - make_metrics(False).estimates["map"]
    assert difference.interval == pytest.approx((1 / 3, 1 / 3))


def test_bootstrap_over_subjects_keeps_rare_class():
    metrics = make_metrics(detects_rare_object=False)
    estimate = bootstrap_subjects_and_seeds([metrics.compute_statistics], np.arange(32) % 8)["map"]
    assert estimate.interval == pytest.approx((1 / 3, 1 / 3))


def test_interval_covers_population_map(monkeypatch):
    monkeypatch.setattr("thz_jax.metrics.bootstrap.NUM_RESAMPLES", 100)
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts/checks/map_coverage.py"))
    rng = np.random.default_rng(0)
    draw_sample = partial(script["draw_synthetic_sample"], score_offset=0)
    coverage = script["measure_coverage"](rng, draw_sample(rng, 100_000), partial(draw_sample, scan_count=316), 100)
    assert coverage.reported >= 0.9 > coverage.percentile
