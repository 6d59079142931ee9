"""`thz evaluate` and `Model.evaluate`, and the selection of the dataset that they evaluate on."""

import json
import shutil

import numpy as np
import pytest

import thz_jax
from tests.commands.perfect_detections import write_perfect_splits
from tests.support import CLASSES_FLAG, make_tiny_settings, run_python, write_files
from tfds_thz import InputError
from tfds_thz.scans.images import encode_png
from tfds_thz.synthetic import generate_voc_files
from thz_jax import compare, evaluate
from thz_jax.data.dataset import open_dataset
from thz_jax.data.settings import DataSettings
from thz_jax.evaluation import eval_dataset
from thz_jax.evaluation.eval_dataset import get_default_split, load_eval_dataset
from thz_jax.inference.model_file import read_model
from thz_jax.migrations.split_rule import infer_split_rule


@pytest.fixture(scope="module")
def dataset(voc):
    return open_dataset(make_tiny_settings(voc).data)


@pytest.fixture(scope="module")
def card(run):
    return read_model(run / "model.safetensors")[0]


def read_metrics(directory):
    return json.loads((directory / "metrics.json").read_text())


def test_results_match_on_one_and_three_devices(run, voc, tmp_path):
    flags = [f"--model={run}", f"--source={voc}", "--split=val", f"--out={tmp_path}"]
    result = run_python("-m", "thz_jax.evaluate", *flags, device_count=3)
    assert result.returncode == 0, result.stderr
    expected_aps = read_metrics(run / "eval/val")["voc"]["ap"]
    assert read_metrics(tmp_path)["voc"]["ap"] == pytest.approx(expected_aps, abs=1e-6)
    expected = json.loads((run / "eval/val/detections.json").read_text())
    actual = json.loads((tmp_path / "detections.json").read_text())
    assert expected
    assert [row["image_id"] for row in actual] == [row["image_id"] for row in expected]
    assert [row["score"] for row in actual] == pytest.approx([row["score"] for row in expected], abs=1e-4)


def test_command_and_api_write_the_same_results(run, voc, tmp_path):
    evaluate.main([f"--model={run}", f"--source={voc}", "--split=val", "--max-pfa=0.1", f"--out={tmp_path}/command"])
    metrics = thz_jax.load(run, max_pfa=0.1).evaluate(voc, "val", out=tmp_path / "api")
    assert metrics == read_metrics(tmp_path / "command")
    assert metrics["operating_point"]["max_pfa"] == 0.1

    def list_files(directory):
        return {path.relative_to(directory) for path in directory.rglob("*")}

    assert list_files(tmp_path / "api") == list_files(tmp_path / "command")


def test_detections_file_is_evaluated_and_audited_without_jax(dataset, voc, tmp_path):
    path = write_perfect_splits(tmp_path / "test.json", dataset, test=0.9)
    flags = [f"--detections={path}", f"--source={voc}", CLASSES_FLAG]
    script = (
        "import sys\n"
        "from thz_jax import audit, evaluate\n"
        f"evaluate.main({[*flags, f'--out={tmp_path}/evaluation']})\n"
        f"audit.main({[*flags, f'--out={tmp_path}/audit']})\n"
        "assert 'jax' not in sys.modules"
    )
    result = run_python("-c", script)
    assert result.returncode == 0, result.stderr


def test_detections_file_matches_its_model_and_is_not_overwritten(run, voc, tmp_path):
    path = tmp_path / "detections.json"
    content = " " + (run / "eval/val/detections.json").read_text()  # the space would be lost if it were rewritten
    path.write_text(content)
    evaluate.main([f"--detections={path}", f"--source={voc}", CLASSES_FLAG, "--split=val", f"--out={tmp_path}"])
    model_metrics = read_metrics(run / "eval/val")
    file_metrics = read_metrics(tmp_path)
    for key in ("voc", "coco", "image_level", "operating_point", "errors"):
        assert file_metrics[key] == model_metrics[key]
    assert "NMS threshold cannot be varied" in file_metrics["sweeps"]["note"]
    assert model_metrics["sweeps"]["note"] is None
    assert path.read_text() == content


def test_operating_point_is_selected_on_val(dataset, voc, tmp_path):
    path = write_perfect_splits(tmp_path / "all.json", dataset, val=0.8, test=0.3)
    evaluate.main([f"--detections={path}", f"--source={voc}", CLASSES_FLAG, "--max-pfa=0.1", f"--out={tmp_path}"])
    metrics = read_metrics(tmp_path)
    assert metrics["voc"]["map"] == metrics["image_level"]["pd_at_2pct_pfa"] == 1
    assert [metrics["operating_point"][key] for key in ("threshold", "max_pfa", "pd")] == [0.4, 0.1, 0]


def test_threshold_override_is_applied_and_reported(dataset, voc, tmp_path):
    path = write_perfect_splits(tmp_path / "all.json", dataset, val=0.8, test=0.3)
    evaluate.main([f"--detections={path}", f"--source={voc}", CLASSES_FLAG, "--threshold=0.2", f"--out={tmp_path}"])
    operating_point = read_metrics(tmp_path)["operating_point"]
    assert [operating_point[key] for key in ("threshold", "overridden", "pd")] == [0.2, True, 1]
    assert "a given threshold" in (tmp_path / "report.html").read_text()


def test_detections_for_another_split_are_rejected(run, voc, tmp_path):
    flags = [f"--detections={run}/eval/val/detections.json", f"--source={voc}", CLASSES_FLAG, f"--out={tmp_path}"]
    with pytest.raises(InputError, match="none on a test scan"):
        evaluate.main(flags)


def test_training_scans_are_rejected_in_any_split(run, voc, tmp_path):
    source = shutil.copytree(voc, tmp_path / "voc")
    shutil.rmtree(source / "ImageSets")
    with pytest.raises(InputError, match="among the model's training scans"):
        evaluate.main([f"--model={run}", f"--source={source}", f"--out={tmp_path / 'out'}"])


def test_val_detections_in_output_directory_are_not_overwritten(dataset, voc, tmp_path):
    val_path = write_perfect_splits(tmp_path / "out/detections.json", dataset, val=0.8)
    test_path = write_perfect_splits(tmp_path / "test.json", dataset, test=0.9)
    content = val_path.read_bytes()
    flags = [f"--detections={test_path}", f"--val-detections={val_path}", f"--source={voc}", f"--out={val_path.parent}"]
    with pytest.raises(InputError, match="is an input"):
        evaluate.main(flags)
    assert val_path.read_bytes() == content


def test_failed_call_leaves_no_stale_results(run, tmp_path):
    output_directory = shutil.copytree(run / "eval/val", tmp_path / "out")
    (output_directory / "notes.txt").write_text("written by the user")
    with pytest.raises(InputError, match="does not exist"):
        evaluate.main([f"--model={tmp_path / 'absent'}", f"--out={output_directory}"])
    assert sorted(entry.name for entry in output_directory.iterdir()) == [".thz", "notes.txt"]


def test_new_source_without_split_is_evaluated_on_all_scans_at_stored_threshold(run, tmp_path):
    def write_source_without_lists(name, seed):
        files = {path: content for path, content in generate_voc_files(6, seed).items() if "ImageSets" not in path}
        return write_files(tmp_path / name, files)

    new_source = write_source_without_lists("new", seed=1)
    model = thz_jax.load(run)
    evaluate.main([f"--model={run}", f"--source={new_source}", f"--out={tmp_path}/out"])
    for metrics in (read_metrics(tmp_path / "out"), model.evaluate(new_source)):
        assert (metrics["split"]["name"], metrics["split"]["scans"]) == ("all", 12)
        assert metrics["operating_point"]["threshold"] == model.operating_point.threshold

    model.evaluate(new_source, "val", out=tmp_path / "val")
    is_calibration_set_by_directory = {tmp_path / "out": False, tmp_path / "val": False, run / "eval/val": True}
    for directory, is_calibration_set in is_calibration_set_by_directory.items():
        assert ("these same scans" in (directory / "report.html").read_text()) == is_calibration_set

    compare.main([str(run), f"--source={new_source}", f"--out={tmp_path}/comparison"])
    assert "Comparison on all" in (tmp_path / "comparison/comparison.html").read_text()

    holdout_card = model.card.model_copy(update={"holdout_subjects": ("F9",)})
    assert get_default_split(load_eval_dataset([holdout_card], {"source": str(new_source)}), [holdout_card]) == "all"
    seen_source = write_source_without_lists("seen", seed=0)
    assert get_default_split(load_eval_dataset([model.card], {"source": str(seen_source)}), [model.card]) == "test"
    with pytest.raises(InputError, match="among the model's training scans"):
        model.evaluate(seen_source, "all")


def test_source_without_objects_is_evaluated_and_compared(run, dataset, voc, tmp_path):
    source = tmp_path / "new"
    for record in dataset.get_split("test")[:3]:
        (image_path,) = (voc / "JPEGImages").glob(f"{record.id}.*")
        write_files(source, {image_path.name: image_path.read_bytes(), f"{record.id}.xml": "<annotation></annotation>"})
    evaluate.main([f"--model={run}", f"--source={source}", f"--out={tmp_path}/out"])
    metrics = read_metrics(tmp_path / "out")
    assert (metrics["split"]["scans"], metrics["split"]["objects"], metrics["voc"]["map"]) == (3, 0, None)
    compare.main([str(run), f"--source={source}", f"--out={tmp_path}/comparison"])
    assert "These scans contain no objects." in (tmp_path / "comparison/comparison.html").read_text()


@pytest.mark.parametrize(
    ("is_single_class_model", "overrides", "message"),
    [
        (True, {"single_class": False}, "trained with data.single_class=True, so it predicts no classes"),
        (False, {"classes": ("knife",)}, "but the data has the classes knife. Train a model on these classes"),
    ],
)
def test_class_mismatch_error_names_cause_and_remedy(card, is_single_class_model, overrides, message):
    with pytest.raises(InputError, match=message):
        load_eval_dataset([card.model_copy(update={"single_class": is_single_class_model})], overrides)


@pytest.mark.parametrize(
    ("trained_rule", "stored_rule", "is_training_source", "expected_opened_rules", "expected_rule"),
    [
        (3, 3, True, [3], 3),
        (2, 2, True, [2], 2),
        (2, None, True, [3, 2], 2),
        (2, 2, False, [2, 3], 3),
        (2, None, False, [3], 3),
    ],
)
def test_stored_split_rule_applies_only_to_training_source(
    card, tmp_path, monkeypatch, trained_rule, stored_rule, is_training_source, expected_opened_rules, expected_rule
):
    # Rules 2 and 3 split differently if the view is at the start of the file name.
    stems = [f"{view}_{number}" for number in range(12) for view in ("front", "back")]
    files = {f"{stem}.png": encode_png(np.tri(30, 30, index, np.uint8) * 255) for index, stem in enumerate(stems)}
    overrides = {"source": str(write_files(tmp_path, files)), "unannotated_is_clean": True}
    card_fields = {"split_rule": stored_rule}
    if is_training_source:
        train_records = open_dataset(DataSettings(**overrides, split_rule=trained_rule)).get_split("train")
        card_fields["trained_on"] = tuple(record.fingerprint for record in train_records)

    opened_rules = []

    def record_open_dataset(settings):
        opened_rules.append(settings.split_rule)
        return open_dataset(settings)

    monkeypatch.setattr(eval_dataset, "open_dataset", record_open_dataset)
    assert load_eval_dataset([card.model_copy(update=card_fields)], overrides).settings.split_rule == expected_rule
    assert opened_rules == expected_opened_rules


@pytest.mark.parametrize(
    ("intensity_rule", "leaked_count_by_rule", "expected"),
    [
        (1, {3: 0}, 3),
        (1, {3: 4, 2: 0}, 2),
        (1, {3: 4, 2: 4, 1: 0}, 1),
        (1, {3: 4, 2: 4, 1: 5}, 3),
        (2, {3: 4, 2: 1}, 2),
    ],
)
def test_inferred_split_rule_is_newest_with_least_leakage(intensity_rule, leaked_count_by_rule, expected):
    # `pop` fails if a rule is tried twice or needlessly.
    assert infer_split_rule(3, intensity_rule, dict(leaked_count_by_rule).pop) == expected
