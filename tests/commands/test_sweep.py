"""Tests sweeps. Except for the shared stage one, training is replaced by a fake whose accuracy its settings decide."""

import json
import runpy
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import thz_jax
from tests.support import TINY_OVERRIDES, make_tiny_settings, write_detections
from tfds_thz import InputError
from tfds_thz.files.atomic import write_json
from tfds_thz.files.csv_io import read_csv, write_csv
from tfds_thz.synthetic import SYNTHETIC_CLASSES
from thz_jax import sweep
from thz_jax.data.dataset import open_dataset
from thz_jax.evaluation.predictions import Predictions
from thz_jax.experiments import planning
from thz_jax.experiments.model_selection import SelectionSet
from thz_jax.experiments.sweep_results import compute_paired_difference
from thz_jax.metrics.bootstrap import Estimate
from thz_jax.metrics.detections import Detections
from thz_jax.training.run_directory import RunDirectory
from thz_jax.training.settings import read_settings
from thz_jax.training.stage_one import compute_stage_one_hash


@pytest.fixture
def trained_paths(monkeypatch):
    """The directory of each run that was trained. A run with weight decay detects nothing, and any other everything."""
    paths = []

    def run_fake_experiment(settings, workdir, gallery, log_report):
        assert not log_report, "a sweep prints its own tables, and not each run's report"
        paths.append(workdir)
        dataset = open_dataset(settings.data)
        write_json(workdir / "config.json", {"format_version": 5, **settings.model_dump(mode="json")})
        write_json(workdir / "run.json", {"data_fingerprint": dataset.fingerprint})
        write_csv(workdir / "history.csv", ["step"], [[10 + 2 * settings.seed]])
        for split in settings.eval.splits:
            detected_records = [] if settings.train.weight_decay else dataset.get_split(split)
            detections_by_id = {
                record.id: Detections.from_unsorted(record.boxes_xyxy, [0.9] * len(record.labels), record.labels)
                for record in detected_records
            }
            write_detections(workdir / "eval" / split / "detections.json", detections_by_id)

    monkeypatch.setattr(planning, "run_experiment", run_fake_experiment)
    return paths


@pytest.fixture
def keep_jax_caches(monkeypatch):
    """Stops a finished run from clearing the compiled functions that later tests reuse."""
    monkeypatch.setattr(planning, "jax", SimpleNamespace(clear_caches=lambda: None))


def run_sweep_command(source, workdir, *flags):
    sweep.main(["--config=demo", f"--workdir={workdir}", *flags, f"--config.data.source={source}"])


def read_map_column(workdir):
    return [row["mAP"] for row in read_csv(workdir / "tables/variants.csv")]


def test_variants_are_trained_once_and_compared_without_test_split(voc, tmp_path, trained_paths, capsys):
    vary_flags = ["--vary", "train.weight_decay=0.1 name=50% <b>|_", "--vary", "model.width=4", "augment.flip=0"]
    run_sweep_command(voc, tmp_path, *vary_flags, "--only-variant=2", "--seeds", "1")
    assert trained_paths == [tmp_path / "train.weight_decay-0.1/seed_1"]
    assert not (tmp_path / "report.html").exists()
    run_sweep_command(voc, tmp_path, *vary_flags, "--seeds", "0", "1")
    assert len(set(trained_paths)) == len(trained_paths) == 6
    assert not list(tmp_path.glob("*/*/eval/test"))

    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert (metrics["scored"], metrics["scans"], metrics["test"]) == (["val"], 12, None)
    assert [variant["map"]["mean"] for variant in metrics["variants"]] == [1, 0, 1]
    assert metrics["variants"][1]["map"]["difference_ci95"] == [-1, -1]
    assert metrics["variants"][2]["runs"][1]["folder"] == "augment.flip-0+model.width-4/seed_1"
    assert "100.0 points of mAP below demo, which is significant" in metrics["verdicts"][0]
    assert "not significant with this many runs and scans" in metrics["verdicts"][1]
    assert metrics["verdicts"][1] in capsys.readouterr().out
    row = read_csv(tmp_path / "tables/variants.csv")[0]
    assert (row["variant"], row["steps"], row["mAP"], row["mAP SD"]) == ("demo", "11", "100.0", "0.0")
    assert "| 100.0 ± 0.0 |" in (tmp_path / "tables/variants.md").read_text()
    assert "& $-$100.0 ($-$100.0 to $-$100.0) &" in (tmp_path / "tables/differences.tex").read_text()
    assert "50% &lt;b&gt;|_" in (tmp_path / "report.html").read_text()

    resumed = thz_jax.run_sweep("demo", tmp_path, [{"train.weight_decay": 0.1}], overrides={"data.source": voc})
    assert len(trained_paths) == 6
    assert "one seed is too few to test significance" in resumed["verdicts"][0]
    with pytest.raises(InputError, match=r"a different train\.epochs \(stored \d+, now 999\)"):
        run_sweep_command(voc, tmp_path, "--config.train.epochs=999")


def test_ensemble_rows_need_no_training(voc, tmp_path, trained_paths):
    vary_flags = ["--vary", "train.weight_decay=0.1"]
    invalid_cases = [
        (["1,3"], "from 1 to 2"),
        (["1,2", "weights=1"], "expected 2 weights"),
        (["1,2", "iou=1"], "no such"),
    ]
    for committee_args, message in invalid_cases:
        with pytest.raises(InputError, match=message):
            run_sweep_command(voc, tmp_path, *vary_flags, "--committee", *committee_args)
    assert not trained_paths

    # With a weight of 1 in 20, the only member that detects anything stays below the minimum score of 0.05.
    committee_flags = ["--committee", "1,2", "--committee", "1,2", "weights=1,19 name=outvoted"]
    run_sweep_command(voc, tmp_path, *vary_flags, *committee_flags)
    rows = [(row["variant"], row["steps"], row["mAP"]) for row in read_csv(tmp_path / "tables/variants.csv")]
    assert rows[2:] == [("committee 1+2", "20", "100.0"), ("outvoted", "20", "0.0")]
    assert len(trained_paths) == 2


def test_rows_without_tta_rerun_inference(voc, tmp_path, trained_paths, monkeypatch):
    load_calls = []

    def record_load_call(run_path, fast, precision):
        load_calls.append((run_path, fast))

    def predict_no_detections(eval_set, model):
        return [Detections.from_unsorted([], [], [])] * len(eval_set.records)

    monkeypatch.setattr("thz_jax.experiments.sweep.load", record_load_call)
    monkeypatch.setattr(SelectionSet, "predict_detections", predict_no_detections)
    classes_assignment = f"data.classes={','.join(SYNTHETIC_CLASSES)}"
    vary_flags = ["--vary", "config=compact_short", "train.weight_decay=0", classes_assignment]
    committee_flags = [
        *("--committee", "1,2", "weights=1,999"),
        *("--committee", "1,2", "one_pass=true", "weights=1,999"),
        *("--committee", "1,2", "one_pass=true"),
    ]
    run_sweep_command(voc, tmp_path, *vary_flags, *committee_flags)
    assert read_map_column(tmp_path)[2:] == ["100.0", "0.0", "100.0"]
    assert load_calls == [(trained_paths[1], True)], "one call serves both rows, and the RetinaNet never uses TTA"

    run_sweep_command(voc, tmp_path, *vary_flags, "--fast")
    assert read_map_column(tmp_path) == ["100.0", "0.0"]
    assert json.loads((tmp_path / "metrics.json").read_text())["fast"]
    assert "ran without test-time augmentation" in (tmp_path / "report.html").read_text()


def test_selection_set_predictions_match_stored_detections(run):
    selection_set = SelectionSet.from_dataset(open_dataset(read_settings(run / "config.json").data))
    predicted = selection_set.predict_detections(thz_jax.load(run))
    for actual, expected in zip(predicted, selection_set.read_detections(run), strict=True):
        assert actual.scores.max(initial=0) == pytest.approx(expected.scores.max(initial=0), abs=1e-3)


def test_test_split_is_evaluated_on_request(voc, tmp_path, trained_paths):
    metrics = thz_jax.run_sweep("demo", tmp_path, overrides={"data.source": voc}, test=True)
    assert metrics["test"]["variants"][0]["map"] == {"mean": 1, "sd": None}
    assert (tmp_path / "tables/test_variants.tex").exists()


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        ([{"hem.ration": 0.2}], "did you mean hem.ratio"),
        ([{"hem.mode": "add"}], "same training settings as demo"),
        ([{"config": "demo", "data.workers": 1}], "same training settings as demo"),
        ([{"seed": 1}], "--seeds"),
        ([{"data.single_class": True}], "different scans or classes"),
        ([{"hem.ratio": 0.2, "name": "demo"}], "two variants are named"),
    ],
)
def test_invalid_variant_is_rejected_before_training(voc, tmp_path, trained_paths, vary, message):
    with pytest.raises(InputError, match=message):
        thz_jax.run_sweep("demo", tmp_path / "sweep", vary, overrides={"data.source": voc})
    assert not trained_paths
    assert not (tmp_path / "sweep").exists()


def test_each_paper_table_runs_as_sweep(voc, tmp_path, trained_paths, monkeypatch):
    run_counts_by_stage_one = Counter()

    def count_stage_one_use(run_path, settings, shared_path, *_):
        run_counts_by_stage_one[shared_path] += 1

    monkeypatch.setattr("thz_jax.experiments.sweep.initialize_from_stage_one", count_stage_one_use)
    monkeypatch.setattr("thz_jax.metrics.bootstrap.NUM_RESAMPLES", 100)
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts/papers/tables.py"))
    overrides = {"data.source": voc, "data.classes": "GA,KK,SS,CP", "train.weight_decay": 0}
    tables = {name: script["reproduce_table"](name, tmp_path, [0], overrides) for name in script["TABLES"]}
    assert tables["mining"].rows[2] == ["RetinaNet + HEM_A", 1, "54.57"]
    assert len(trained_paths) == 25
    assert list(run_counts_by_stage_one.values()) == [4, 10]


def test_selection_set_excludes_test_scans_of_held_out_subjects(voc):
    source_dataset = open_dataset(make_tiny_settings(voc).data)
    subject = source_dataset.get_split("test")[0].name.subject
    dataset = open_dataset(make_tiny_settings(voc, data__holdout_subjects=subject).data)
    subject_train_records = [record for record in source_dataset.get_split("train") if record.name.subject == subject]
    assert subject_train_records
    expected_ids = sorted(record.id for record in (*source_dataset.get_split("val"), *subject_train_records))
    assert sorted(record.id for record in SelectionSet.from_dataset(dataset).records) == expected_ids


def test_source_test_split_is_used_when_subjects_are_held_out(
    voc, tmp_path, trained_paths, keep_jax_caches, monkeypatch
):
    evaluated_ids = {}

    def predict_no_detections(name, model, dataset, split):
        return Predictions(name, split, dataset.get_split(split), [], None, None, 0.02, frozenset(), 0)

    def write_fake_results(result, dataset, output_directory, *_):
        evaluated_ids[output_directory.name] = {record.id for record in result.predictions.records}
        write_detections(output_directory / "detections.json", {})

    monkeypatch.setattr(planning, "load", lambda *_, **__: SimpleNamespace(name="model"))
    monkeypatch.setattr(planning, "predict_split", predict_no_detections)
    monkeypatch.setattr(
        planning, "evaluate_predictions", lambda predictions, *_: SimpleNamespace(predictions=predictions)
    )
    monkeypatch.setattr(planning, "write_results", write_fake_results)
    overrides = {"data.source": voc, "data.holdout_subjects": "F1"}
    metrics = thz_jax.run_sweep("demo", tmp_path, overrides=overrides, test=True)

    test_ids = {record.id for record in open_dataset(make_tiny_settings(voc).data).get_split("test")}
    assert evaluated_ids["source_test"] == test_ids
    assert metrics["test"]["scans"] == len(test_ids)
    assert evaluated_ids["held_out"].isdisjoint(test_ids)
    assert not (tmp_path / "base/seed_0/eval/test").exists()


def test_initial_model_trained_on_held_out_subjects_is_rejected_before_training(voc, run, tmp_path, trained_paths):
    overrides = {"data.source": voc, "data.holdout_subjects": "F1"}
    with pytest.raises(InputError, match=r"held-out scans .* are among the model's training"):
        thz_jax.run_sweep("demo", tmp_path, [{"train.init_from": run}], overrides=overrides)
    assert not trained_paths


def test_mining_variants_start_from_one_shared_stage_one(voc, run, tmp_path, capsys, monkeypatch):
    """test_accelerator.py trains such runs to completion."""
    monkeypatch.setattr(planning.PlannedRun, "finish", lambda *_, **__: None)
    overrides = {**TINY_OVERRIDES, "data.source": voc}
    thz_jax.run_sweep("demo", tmp_path, [{"hem.ratio": 0.2}], overrides=overrides, only=[1, 2])
    assert capsys.readouterr().err.count("step 72: loss") == 1
    expected_history = [row for row in read_csv(run / "history.csv") if row["round"] == "0"]
    for directory_name, ratio in (("base", 0.1), ("hem.ratio-0.2", 0.2)):
        run_directory = RunDirectory(tmp_path / directory_name / "seed_0")
        run_directory.check_settings(make_tiny_settings(voc, hem__ratio=ratio))
        assert run_directory.latest.has_checkpoint
        assert read_csv(run_directory.path / "history.csv") == expected_history


@pytest.mark.parametrize(
    ("schedule", "changes", "is_shared"),
    [
        ("constant", {"hem__mode": "off"}, True),
        ("constant", {"hem__loops": 9}, True),
        ("cosine", {"hem__ratio": 0.3}, True),
        ("cosine", {"hem__mode": "off"}, False),
        ("cosine", {"hem__loops": 9}, False),
        ("constant", {"seed": 1}, False),
    ],
)
def test_stage_one_is_shared_only_with_same_seed_and_learning_rate_schedule(voc, schedule, changes, is_shared):
    base_settings = make_tiny_settings(voc, train__schedule=schedule)
    changed_settings = make_tiny_settings(voc, train__schedule=schedule, **changes)
    dataset = open_dataset(base_settings.data)
    is_same_hash = compute_stage_one_hash(base_settings, dataset) == compute_stage_one_hash(changed_settings, dataset)
    assert is_same_hash == is_shared


def test_run_killed_before_its_report_gets_one_without_training(voc, run, tmp_path, keep_jax_caches, monkeypatch):
    monkeypatch.setattr(planning, "run_experiment", None)
    path = shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints", "report.html"))
    planned_run = planning.RunPlanner().plan_run("killed", make_tiny_settings(voc), path)
    assert not planned_run.is_finished
    planned_run.finish()
    assert planned_run.is_finished
    assert (path / "eval/val/report.html").exists()


def test_paired_difference_interval_covers_scans_and_seeds():
    def compute_interval(differences, bootstrap_margin):
        baseline = Estimate(0.0, np.zeros(2001))
        offsets = np.linspace(-bootstrap_margin, bootstrap_margin, 2001) / 0.95
        estimates = [Estimate(difference, difference + offsets) for difference in differences]
        return compute_paired_difference(estimates, [baseline] * len(estimates)).interval

    seed_margin = 4.3027 / 3**0.5  # Student's t for three seeds with a standard deviation of 1
    assert compute_interval([2], 3) == compute_interval([2, 2], 3) == pytest.approx((-1, 5))
    assert compute_interval([1, 2, 3], 0) == pytest.approx((2 - seed_margin, 2 + seed_margin), abs=1e-3)
    assert compute_interval([1, 2, 3], 3)[1] == pytest.approx(2 + (9 + seed_margin**2) ** 0.5, abs=1e-3)
