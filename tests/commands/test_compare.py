"""`thz compare` and `thz_jax.compare_models`."""

import json

import pytest

import thz_jax
from tests.commands.perfect_detections import write_perfect_splits
from tests.support import CLASSES_FLAG, make_detections, make_record, make_tiny_settings
from tfds_thz import InputError
from tfds_thz.files.csv_io import read_csv
from thz_jax import compare
from thz_jax.api.comparison import get_entry_name
from thz_jax.data.dataset import open_dataset
from thz_jax.evaluation.predictions import Predictions
from thz_jax.experiments.comparison import Comparison
from thz_jax.metrics.operating_point import Calibration

BOX = (0, 0, 10, 10)


@pytest.fixture(scope="module")
def dataset(voc):
    return open_dataset(make_tiny_settings(voc).data)


def read_val_map(run):
    return json.loads((run / "eval/val/metrics.json").read_text())["voc"]["map"]


def make_predictions(threat_count, alarm_indices=(), calibration=None, unsuitable_scan_count=None):
    """Returns predictions on 30 scans, of which the first `threat_count` have an object."""
    objects = [[(0, *BOX)] if index < threat_count else [] for index in range(30)]
    boxes = [[(0, 0.9, *BOX)] if index in alarm_indices else [] for index in range(30)]
    return Predictions(
        name="",
        split="test",
        records=[make_record(*scan_objects, id=str(index)) for index, scan_objects in enumerate(objects)],
        detections=[make_detections(*scan_boxes) for scan_boxes in boxes],
        candidates=None,
        calibration=calibration or Calibration(),
        max_pfa=0.02,
        train_fingerprints=frozenset(),
        seen_scan_count=None,
        unsuitable_scan_count=unsuitable_scan_count,
    )


def test_entry_names_omit_local_directories():
    paths = ["/home/ann/runs/a/detections.json", "/home/ann/runs/b/detections.json", "../ann/hem", "runs/mine"]
    expected = ["a/detections.json", "b/detections.json", "hem", "runs/mine"]
    assert [get_entry_name(path, paths) for path in paths] == expected


def test_command_averages_runs_and_reports_differences(run, dataset, voc, tmp_path):
    perfect_path = write_perfect_splits(tmp_path / "best.json", dataset, val=0.9)
    empty_path = tmp_path / "none.json"
    empty_path.write_text("[]")
    entries = [f"best={perfect_path}", f"mixed={perfect_path},{empty_path}", str(run)]
    compare.main([*entries, f"--source={voc}", "--split=val", f"--out={tmp_path}"])

    _, mixed_row, model_row = read_csv(tmp_path / "tables/comparison.csv")
    expected = {"mAP": "50.0", "Δ mAP": "-50.0", "Δ mAP low": "-50.0", "mAP of each run": "100.0 / 0.0"}
    assert {column: mixed_row[column] for column in expected} == expected
    assert float(model_row["mAP"]) == pytest.approx(100 * read_val_map(run), abs=1e-3)
    assert (tmp_path / "figures/comparison_radar.svg").exists()
    page = (tmp_path / "comparison.html").read_text()
    assert "mixed is 50.0 points of mAP below best" in page
    assert str(run.parent) not in page


def test_must_not_lose_fails_on_regression_at_deployed_threshold(dataset, voc, tmp_path, capsys):
    """On test, `strict` has the same mAP as `old`, but its threshold from val misses every threat."""
    old_path = write_perfect_splits(tmp_path / "old.json", dataset, val=0.4, test=0.3)
    strict_path = write_perfect_splits(tmp_path / "strict.json", dataset, val=1, test=0.3)
    output_directory = tmp_path / "out"
    flags = [f"--source={voc}", CLASSES_FLAG, f"--out={output_directory}", "--must-not-lose"]
    assert compare.main([f"old={old_path}", f"strict={strict_path}", *flags]) == 1

    captured = capsys.readouterr()
    assert captured.out.index("threshold") < captured.out.index("mAP")
    assert "worse than old: strict" in captured.err
    deployed_rows = read_csv(output_directory / "tables/deployed.csv")
    assert [(row["threshold"], row["Pd"]) for row in deployed_rows] == [("0.200", "100.0"), ("0.500", "0.0")]
    assert read_csv(output_directory / "tables/comparison.csv")[1]["Δ mAP"] == "0.0"
    threat_ids = [record.id for record in dataset.get_split("test") if len(record.labels)]
    assert [row["image_id"] for row in read_csv(output_directory / "lost.csv")] == threat_ids
    assert "S_P_" not in (output_directory / "comparison.html").read_text()
    assert compare.main([f"strict={strict_path}", f"old={old_path}", *flags]) == 0


def test_compare_models_returns_metrics_and_regressions(dataset, voc, tmp_path):
    old_path = write_perfect_splits(tmp_path / "old.json", dataset, val=0.4, test=0.3)
    strict_path = write_perfect_splits(tmp_path / "strict.json", dataset, val=1, test=0.3)
    entries = {"old": old_path, "strict": str(strict_path), "both": [old_path, strict_path]}
    result = thz_jax.compare_models(entries, voc, classes=dataset.classes)
    assert (result.baseline, result.split, result.summary) == ("old", "test", "")
    assert result.regressions == ["strict", "both"]
    assert {name: metrics["pd"] for name, metrics in result.metrics.items()} == {"old": 1, "strict": 0, "both": 0.5}
    assert result.metrics["strict"]["map"] == 1
    assert result.metrics["strict"]["caught_at_2pct"] is None, "it requires 50 empty people"


def test_compare_models_uses_loaded_model_with_its_own_threshold(run, voc):
    result = thz_jax.compare_models({"stored": run, "strict": thz_jax.load(run, threshold=1)}, voc, "val")
    for metrics in result.metrics.values():
        assert metrics["map"] == pytest.approx(read_val_map(run), abs=1e-5)
    assert result.metrics["stored"]["pd"] > result.metrics["strict"]["pd"] == 0


@pytest.mark.parametrize(
    ("models", "options", "message"),
    [
        ([], {}, "non-empty list or dict"),
        ("shipped", {}, "non-empty list or dict"),
        ({"seeds": []}, {}, r"models\['seeds'\] is empty"),
        (["shipped", "shipped"], {}, "two entries of models are named 'shipped'"),
        (["shipped"], {"must_not_lose": True}, "requires a baseline and at least one other entry"),
    ],
)
def test_compare_models_rejects_invalid_entries(models, options, message):
    with pytest.raises(InputError, match=message):
        thz_jax.compare_models(models, **options)


@pytest.mark.parametrize(
    ("lost_count", "gained_count", "false_alarm_count", "expected"),
    [(5, 0, 0, []), (6, 0, 0, ["new"]), (9, 3, 0, []), (0, 9, 6, ["new"])],
)
def test_regression_is_mcnemar_test_on_misses_or_false_alarms(lost_count, gained_count, false_alarm_count, expected):
    new_alarm_indices = [*range(lost_count, 10 + gained_count), *range(20, 20 + false_alarm_count)]
    entries = {
        "old": [make_predictions(threat_count=20, alarm_indices=range(10))],
        "new": [make_predictions(threat_count=20, alarm_indices=new_alarm_indices)],
    }
    assert Comparison(entries, ["a"]).find_regressions() == expected


def test_significantly_more_unsuitable_scans_is_a_regression():
    calibration = Calibration(threat_scans=1, hit_scores=(0.9,))
    entries = {
        name: [make_predictions(threat_count=6, calibration=calibration, unsuitable_scan_count=count)]
        for name, count in {"old": 1, "similar": 7, "strict": 8}.items()
    }
    assert Comparison(entries, ["a"]).find_regressions() == ["strict"]


@pytest.mark.parametrize(("threat_count", "expected"), [(0, False), (5, False), (6, True)])
def test_detecting_a_regression_requires_six_threats(threat_count, expected):
    assert Comparison({"old": [make_predictions(threat_count)]}, ["a"]).can_detect_regression == expected
