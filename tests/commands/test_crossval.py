"""Tests cross-validation. Training is replaced by a fake that detects every object except those on subject M3."""

import dataclasses
import json

import numpy as np
import pytest

import thz_jax
from tests.support import make_record, write_detections, write_files
from tfds_thz import InputError
from tfds_thz.files.atomic import write_json
from thz_jax import crossval
from thz_jax.config import load_config, resolve_settings
from thz_jax.data.dataset import open_dataset
from thz_jax.data.folds import assign_screenings_to_folds
from thz_jax.experiments import planning
from thz_jax.experiments.crossval import assign_subjects_to_folds
from thz_jax.metrics.bootstrap import bootstrap_subjects_and_seeds
from thz_jax.metrics.detections import Detections


def make_fake_detections(record, score):
    """Returns the record's annotations at `score`, or a false positive at half that score if it has none."""
    if len(record.labels):
        return Detections.from_unsorted(record.boxes_xyxy, [score] * len(record.labels), record.labels)
    return Detections.from_unsorted([0, 0, 9, 9], [score / 2], [0])


@pytest.fixture
def trained_datasets(monkeypatch):
    """The dataset of each run that was trained."""
    datasets = []

    def run_fake_experiment(settings, workdir, gallery, log_report):
        dataset = open_dataset(settings.data)
        datasets.append(dataset)
        write_json(workdir / "config.json", settings.model_dump(mode="json"))
        write_json(workdir / "run.json", {"data_fingerprint": dataset.fingerprint})
        score = 0.9 if "F1" in settings.data.holdout_subjects else 0.2  # no single threshold separates both folds
        for split in settings.eval.splits:
            detections_by_id = {
                record.id: make_fake_detections(record, score)
                for record in dataset.get_split(split)
                if record.name.subject != "M3"
            }
            write_detections(workdir / "eval" / split / "detections.json", detections_by_id)

    monkeypatch.setattr(planning, "run_experiment", run_fake_experiment)
    return datasets


def run_crossval_command(source, workdir, *flags):
    crossval.main(["--config=demo", f"--config.data.source={source}", f"--workdir={workdir}", "--folds=2", *flags])


def test_folds_are_trained_once_and_pooled(voc, tmp_path, trained_datasets, capsys):
    run_crossval_command(voc, tmp_path, "--only-fold=2", "--seeds", "0", "1")
    assert len(trained_datasets) == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["seed_0", "seed_1"]
    run_crossval_command(voc, tmp_path, "--seeds", "0", "1")
    assert len(trained_datasets) == 4
    assert "6 subjects in 2 folds" in capsys.readouterr().out
    for dataset in trained_datasets:
        subjects = {split: {record.name.subject for record in records} for split, records in dataset.splits.items()}
        assert len(subjects["test"]) == 3
        assert subjects["test"].isdisjoint(subjects["train"] | subjects["val"])

    records = [*trained_datasets[0].get_split("test"), *trained_datasets[-1].get_split("test")]
    expected_pd = np.mean([record.name.subject != "M3" for record in records if len(record.labels)])
    metrics_text = (tmp_path / "metrics.json").read_text()
    metrics = json.loads(metrics_text)
    assert (metrics["people"], metrics["scans"], len({record.id for record in records})) == (6, 60, 60)
    assert (metrics["pooled"]["pd"], metrics["pooled"]["pfa"]) == (pytest.approx(expected_pd), 0)
    assert metrics["pooled"]["pfa_ci95"][1] > 0.1
    assert metrics["pooled"]["pd_ci95"][1] == 1
    assert [rates["pd"] for rates in metrics["by_person"].values()] == [1, 1, 1, 1, 1, 0]
    assert [(row["seed"], row["fold"], row["pd"] == 1) for row in metrics["folds"]] == [
        (seed, fold, fold == 1) for seed in (0, 1) for fold in (1, 2)
    ]
    assert metrics["mean_of_folds"]["pd"] == pytest.approx((1 + metrics["folds"][1]["pd"]) / 2)
    assert "M3" not in metrics_text
    assert ">M3" not in (tmp_path / "report.html").read_text()
    for file_name in ("detections.json", "detections_seed_1.json"):
        image_ids = {row["image_id"] for row in json.loads((tmp_path / file_name).read_text())}
        assert image_ids == {record.id for record in records if record.name.subject != "M3"}

    with pytest.raises(InputError, match=r"a different train\.epochs \(stored \d+, now 999\)"):
        run_crossval_command(voc, tmp_path, "--config.train.epochs=999")
    assert len(trained_datasets) == 4
    assert not (tmp_path / "metrics.json").exists()


def test_cross_validate_returns_content_of_metrics_file(voc, tmp_path, trained_datasets):
    overrides = {"data.source": voc}
    assert thz_jax.cross_validate("demo", str(tmp_path), folds=2, overrides=overrides, only_fold=1) == {}
    metrics = thz_jax.cross_validate("demo", str(tmp_path), folds=2, overrides=overrides)
    assert metrics == json.loads((tmp_path / "metrics.json").read_text())
    assert len(trained_datasets) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"only_fold": 3}, "only_fold must be from 1 to 2, got 3"),
        ({"seeds": [-1]}, r"seeds must be integers .* got \[-1\]"),
        ({"overrides": {"data.holdout_subjects": "F1"}}, r"data\.holdout_subjects must be empty.* got F1"),
    ],
)
def test_cross_validate_rejects_invalid_argument_before_training(tmp_path, trained_datasets, arguments, message):
    with pytest.raises(InputError, match=message):
        thz_jax.cross_validate("demo", tmp_path, folds=2, **arguments)
    assert not trained_datasets


def test_more_folds_than_subjects_or_screenings_is_rejected():
    with pytest.raises(InputError, match="number of screenings, 2, got 3"):
        assign_screenings_to_folds([make_record(id=scan_id) for scan_id in ("a_front", "a_back", "b")], 3)
    with pytest.raises(InputError, match="from 2 to 2"):
        assign_subjects_to_folds([make_record(id=f"S_N_F{number}_front_1") for number in (1, 2)], 3)


def test_folds_of_screenings_are_stratified_and_keep_duplicates_together():
    records = [make_record(*[(0, 0, 0, 9, 9)] * (index % 4 == 0), id=str(index)) for index in range(16)]
    records.append(dataclasses.replace(records[1], id="copy"))
    folds = assign_screenings_to_folds(records, 4)
    assert [len(fold & {"0", "4", "8", "12"}) for fold in folds] == [1] * 4
    assert any({"1", "copy"} <= fold for fold in folds)
    assert assign_screenings_to_folds(records[::-1], 4) == folds


@pytest.mark.parametrize("has_one_subject", [False, True])
def test_source_without_subjects_is_folded_by_screening(voc, tmp_path, trained_datasets, capsys, has_one_subject):
    files = {}
    for scan_path in (voc / "JPEGImages").iterdir():
        view, session = scan_path.stem.split("_")[-2:]
        if int(session) < 20:
            files[f"{session}_{view}.png"] = scan_path.read_bytes()
            files[f"{session}_{view}.xml"] = (voc / "Annotations" / f"{scan_path.stem}.xml").read_bytes()
    if has_one_subject:
        files["people.csv"] = "scan,person\n" + "".join(f"{name},Ann\n" for name in files if name.endswith(".png"))
    source = write_files(tmp_path / "scans", files)
    workdir = tmp_path / "folds"
    run_crossval_command(source, workdir, "--folds=5", "--only-fold=2")
    run_crossval_command(source, workdir, "--folds=5")
    assert len(trained_datasets) == 5
    for dataset in trained_datasets:
        sessions = [{record.name.session for record in records} for records in dataset.splits.values()]
        assert all(sessions) and sum(map(len, sessions)) == len(set().union(*sessions))
    assert len({record.id for dataset in trained_datasets for record in dataset.splits["test"]}) == 40

    metrics = json.loads((workdir / "metrics.json").read_text())
    assert (metrics["grouped_by"], metrics["scans"], metrics["pooled"]["pd"]) == ("screening", 40, 1)
    assert [row["scans"] for row in metrics["folds"]] == [8] * 5
    assert metrics["carriers"]["carriers"] == 20
    assert "overstates" in metrics["bias_note"]
    for text in (capsys.readouterr().out, (workdir / "report.html").read_text()):
        assert "20 screenings in 5 folds" in text and "this overstates AP" in text

    stored_settings = resolve_settings(load_config(str(workdir / "seed_0/fold_2/config.json")))
    assert open_dataset(stored_settings.data).fingerprint == trained_datasets[0].fingerprint
    with pytest.raises(InputError, match=r"a different data\.holdout_fold"):
        run_crossval_command(source, workdir, "--folds=4")


def test_intervals_cover_variance_over_subjects_and_seeds():
    subject_indices = np.arange(1000) // 100

    def compute_interval(*hits_by_seed):
        statistics_fns = [
            lambda weights, hits=hits: {"pd": weights @ hits / weights.sum(axis=1)} for hits in hits_by_seed
        ]
        return bootstrap_subjects_and_seeds(statistics_fns, subject_indices)["pd"].interval

    alternating_subjects = subject_indices % 2
    alternating_scans = np.arange(1000) % 2
    margin = 2.26 / 6  # Student's t for ten subjects, times the standard error
    assert compute_interval(alternating_scans) == (0.5, 0.5)
    assert compute_interval(alternating_subjects) == pytest.approx((0.5 - margin, 0.5 + margin), abs=0.03)
    assert compute_interval(alternating_scans, np.zeros(1000, int)) == (0, 0.5)


def test_subjects_from_people_csv_are_folded_and_anonymized(voc, tmp_path, trained_datasets):
    """Without split lists each subject is in a single split, so a fold may remove the entire val split."""
    files = {}
    for number, scan_path in enumerate(sorted((voc / "JPEGImages").iterdir())):
        files[f"{number}.png"] = scan_path.read_bytes()
        files[f"{number}.xml"] = (voc / "Annotations" / f"{scan_path.stem}.xml").read_bytes()
    files["people.csv"] = "scan,person\n" + "".join(f"{number},Ann Lee {number % 5}\n" for number in range(60))
    workdir = tmp_path / "folds"
    run_crossval_command(write_files(tmp_path / "scans", files), workdir, "--folds=5")
    assert [row["scans"] for row in json.loads((workdir / "metrics.json").read_text())["folds"]] == [12] * 5
    for path in (workdir / "metrics.json", workdir / "report.html", *workdir.glob("tables/*")):
        assert "Ann Lee" not in path.read_text(), path
