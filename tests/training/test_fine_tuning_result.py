"""Fine-tuning returns the starting model under the new class names, unless the tuned weights are shown to be better."""

import json
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import thz_jax
from tests.support import make_detections, make_record, make_tiny_settings, train_tiny_model
from tfds_thz import InputError
from tfds_thz.files.csv_io import read_csv
from tfds_thz.synthetic import generate_voc_files
from thz_jax.data.dataset import open_dataset
from thz_jax.detectors.compact import CompactSettings
from thz_jax.detectors.relabelled import RelabelledSettings
from thz_jax.evaluation.predictions import Predictions, predict_split
from thz_jax.experiments.fine_tuning import choose_interpolation
from thz_jax.experiments.start_survey import Survey
from thz_jax.inference.model_file import read_model, save_model
from thz_jax.metrics.aggregate import compute_metrics
from thz_jax.metrics.operating_point import Calibration
from thz_jax.migrations.run import upgrade_config
from thz_jax.training.class_map import compute_class_votes, fit_class_map, relabel_candidates
from thz_jax.training.initialization import InitialWeights, interpolate_weights
from thz_jax.training.settings import Settings
from thz_jax.training.starting_model import choose_input_size, read_trainable_network

BOX = (10, 10, 30, 30)
STORED_CALIBRATION = Calibration(
    clean_scans=131, threat_scans=100, alarm_scores=(0.3,) * 131, hit_scores=(0.7,) * 90, single_class_ap=0.9
)


def make_metrics(hit_count, object_count):
    """Returns the metrics of a detector that finds the first `hit_count` of `object_count` objects, one per scan."""
    records = [make_record((0, *BOX))] * object_count
    hits = [make_detections((0, 0.9, *BOX))] * hit_count
    return compute_metrics(records, hits + [make_detections()] * (object_count - hit_count), ["gun"])


def make_predictions(split, scans, unsuitable_count=0, is_seen=False):
    """Each of `scans` is (the annotated label or None, the predicted label, the score) of a box at `BOX`."""
    records = [make_record() if label is None else make_record((label, *BOX)) for label, _, _ in scans]
    detections = [make_detections((label, score, *BOX)) for _, label, score in scans]
    fingerprints = frozenset(record.fingerprint for record in records if is_seen)
    arguments = (records, detections, detections, Calibration(), 0.02, fingerprints)
    return Predictions("start", split, *arguments, seen_scan_count=0, unsuitable_scan_count=unsuitable_count)


def make_survey(train_scans, val_scans=((0, 0, 0.7), (None, 0, 0.3)), **train_options):
    card = SimpleNamespace(model=CompactSettings(), calibration={"fast": STORED_CALIBRATION})
    model = SimpleNamespace(classes=("GA", "KK"), mode="fast", card=card)
    train = make_predictions("train", train_scans, **train_options)
    return Survey(model, ("gun", "knife"), train, make_predictions("val", val_scans))


def test_class_votes_come_from_matching_candidates():
    record = make_record((0, *BOX), (1, 50, 50, 70, 70), (1, *BOX), difficult=[False, False, True])
    candidates = make_detections((2, 0.8, *BOX), (0, 0.4, *BOX), (1, 0.9, 0, 100, 20, 120))
    np.testing.assert_allclose(compute_class_votes(record, candidates, 3), [[0.5**5, 0, 1], [0, 0, 0], [0, 0, 0]])
    assert compute_class_votes(make_record(), make_detections(), 3).shape == (0, 3)


def test_class_map_merges_classes_and_keeps_known_names():
    votes = np.eye(4)[[0, 1, 2, 2, 3]]
    class_map = fit_class_map(votes, np.array([0, 0, 0, 0, 1]), ["KK", "CK", "GA", "CP"], ["blade", "ga", "cp"])
    assert class_map.argmax(axis=1).tolist() == [0, 0, 1, 2]
    assert class_map.max(axis=1).tolist() == [1, 1, 1, 1]
    assert class_map[3, 1] == 0


@pytest.mark.parametrize("class_map", [((1.0, 0.5),), ((1.0, 0.5), (1.0,)), ((1.0, 0.5), (0.9, 0.1))])
def test_invalid_class_map_is_rejected(class_map):
    with pytest.raises(ValueError, match="class_map must be"):
        RelabelledSettings(source=CompactSettings(), source_classes=("a", "b"), class_map=class_map)


def test_interpolation_keeps_new_outputs_and_integers():
    initial = {"params": {"out": {"bias": np.zeros(3, "f")}, 0: np.float32(0)}, "state": {"count": np.int32(0)}}
    tuned = {"params": {"out": {"bias": np.full(3, 4, "f")}, 0: np.float32(8)}, "state": {"count": np.int32(7)}}
    result = interpolate_weights(InitialWeights(initial, new_outputs={"out/bias": [2]}), tuned, 0.25)
    assert result["params"]["out"]["bias"].tolist() == [1, 1, 4]
    assert (result["params"][0], result["state"]["count"]) == (2, 7)


@pytest.mark.parametrize(
    ("object_count", "hit_counts", "deficiency", "expected_weight"),
    [
        (5, (0, 5, 5), "", 0),  # a val of 5 scans cannot show anything
        (30, (20, 21, 22), "", 0),
        (30, (10, 25, 20), "", 0.5),
        (100, (70, 69, 71), "", 1),
        (100, (70, 70, 69), "", 0),
        (5, (2, 2, 2), "it finds little", 1),
        (30, (25, 5, 5), "it finds little", 0),
    ],
)
def test_tuned_weights_need_evidence(object_count, hit_counts, deficiency, expected_weight):
    start, averaged, tuned = (make_metrics(hit_count, object_count) for hit_count in hit_counts)
    assert choose_interpolation({0.5: averaged, 1.0: tuned}, start, deficiency)[0] == expected_weight


def test_start_is_deficient_if_it_finds_little_or_cannot_name_a_class():
    assert make_survey([(0, 0, 0.7), (1, 1, 0.7)] * 10).describe_deficiency() == ""
    assert make_survey([(0, 0, 0.7)] * 12 + [(1, 0, 0.7)] * 8).describe_deficiency().endswith("objects of knife")
    false_alarms = [(0, 0, 0.2), (1, 1, 0.2)] * 5 + [(None, 0, 0.9)] * 60
    assert "single-class AP" in make_survey(false_alarms).describe_deficiency()


def test_threshold_is_kept_only_if_val_is_too_small_and_scores_have_not_moved():
    threats, negatives = [(0, 0, 0.7)] * 15, [(None, 0, 0.3)] * 20
    inherited = make_survey(threats + negatives).get_inherited_calibration(0.02)["fast"]
    assert inherited.select_operating_point(0.02).threshold == 0.5
    assert "fine-tuned" in inherited.note
    assert not make_survey(threats + negatives, val_scans=threats + negatives * 7).get_inherited_calibration(0.02)
    assert not make_survey(threats + negatives, unsuitable_count=10).get_inherited_calibration(0.02)
    assert not make_survey(threats + [(None, 0, 0.6)] * 20).get_inherited_calibration(0.02)
    assert not make_survey([(0, 0, 0.4)] * 15 + negatives).get_inherited_calibration(0.02)
    assert make_survey([(0, 0, 0.4)] * 15, is_seen=True).get_inherited_calibration(0.02)


@pytest.mark.parametrize(("native_hw", "expected_hw"), [((640, 288), (880, 335)), ((192, 96), (192, 96))])
def test_input_size_is_inherited_if_similar(native_hw, expected_hw):
    assert choose_input_size(native_hw, (880, 335)) == expected_hw


def test_format_5_run_keeps_returning_its_tuned_weights():
    config = make_tiny_settings("unused", train__init_from="shipped").model_dump()
    assert Settings.model_validate(upgrade_config(config | {"format_version": 6})).train.compares_with_start
    del config["train"]["interpolation"], config["train"]["fine_tuning_rule"]
    assert not Settings.model_validate(upgrade_config(config | {"format_version": 5})).train.compares_with_start


def test_callbacks_must_be_a_list_of_functions(tmp_path):
    with pytest.raises(InputError, match="callbacks must be a list"):
        thz_jax.fit("demo", tmp_path, callbacks=print)


def test_default_keeps_the_start_and_its_threshold_and_learns_the_names(run, tmp_path, capsys):
    source = tmp_path / "scans"
    for name, content in generate_voc_files(15, seed=1).items():
        for old_name, new_name in ((b"GA", b"gun"), (b"KK", b"blade"), (b"SS", b"blade"), (b"CP", b"phone")):
            content = content.replace(b">%s<" % old_name, b">%s<" % new_name) if name.endswith(".xml") else content
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_bytes(content)
    start_path = tmp_path / "start.safetensors"
    card, variables = read_model(run / "model.safetensors")
    calibration = card.calibration["accurate"].with_empty_scans(np.full(20, 0.3))  # more than the new val has
    save_model(start_path, card.model_copy(update={"calibration": {"accurate": calibration}}), variables)
    start = thz_jax.load(start_path)
    overrides = {
        "data__classes": "phone,blade,gun",
        "train__init_from": start_path,
        "train__max_steps": 2,
        "hem__mode": "off",
    }
    workdir = train_tiny_model(source, tmp_path / "run", **overrides)

    model = thz_jax.load(workdir)
    assert model.classes == ("phone", "blade", "gun")
    assert model.operating_point.threshold == start.operating_point.threshold
    jax.tree.map(np.testing.assert_array_equal, read_trainable_network(str(workdir))[1], start.variables)
    class_map = np.array(model.card.model.class_map)
    dataset = open_dataset(make_tiny_settings(source, **overrides).data)
    start_predictions, predictions = (predict_split("", detector, dataset, "val") for detector in (start, model))
    for candidates, detections in zip(start_predictions.candidates, predictions.detections, strict=True):
        expected = relabel_candidates(candidates, class_map, start.card.model)
        assert detections.scores.max(initial=0) == candidates.scores.max(initial=0)
        np.testing.assert_allclose(detections.scores[:5], expected.scores[:5], atol=1e-5)
    metrics = json.loads((workdir / "eval/val/metrics.json").read_text())
    assert metrics["starting_model"]["interpolation"] == 0
    assert metrics["voc"]["map"] > 0.5 * metrics["voc"]["single_class_ap"] > 0.2
    last_lines = capsys.readouterr().out.splitlines()[-2:]
    assert "keeps the weights of the starting model" in last_lines[0] and "a difference of +0.0" in last_lines[0]
    assert "Comparison with the starting model" in (workdir / "eval/val/report.html").read_text()

    # The finished run selects again from its own copy of the starting model.
    start_path.unlink()
    train_tiny_model(source, workdir, **overrides, train__interpolation=1)
    assert thz_jax.load(workdir).card.model.kind == "retinanet"
    tuned_metrics = json.loads((workdir / "eval/val/metrics.json").read_text())
    start_ap = tuned_metrics["starting_model"]["single_class_ap"]
    assert start_ap == pytest.approx(metrics["voc"]["single_class_ap"], abs=0.01)
    assert read_csv(workdir / "eval/val/tables/starting_model.csv")[0]["figure"] == "single-class AP"
