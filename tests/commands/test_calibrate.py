import shutil
from dataclasses import replace

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

import thz_jax
from tests.support import write_files
from tfds_thz import InputError, synthetic
from tfds_thz.scans.images import encode_png
from thz_jax import calibrate
from thz_jax.evaluation import source_calibration
from thz_jax.inference.model import Model
from thz_jax.inference.model_file import compute_weights_checksum, read_model, save_model

EMPTY_SCAN_COUNT = 20


@pytest.fixture(scope="module")
def empty_directory(tmp_path_factory):
    """Distinct scans without objects, one duplicate and one blank image."""
    files = {
        f"{index}.png": encode_png(synthetic.draw_scan(np.random.default_rng([7, index]), [])[0])
        for index in range(EMPTY_SCAN_COUNT)
    }
    files["copy.png"] = files["0.png"]
    files["blank.png"] = encode_png(np.zeros(synthetic.SIZE_HW, np.uint8))
    return write_files(tmp_path_factory.mktemp("empty"), files)


def test_calibrated_copy_meets_max_pfa_on_empty_scans(run, empty_directory, tmp_path, capsys):
    original_content = (run / "model.safetensors").read_bytes()
    output_path = tmp_path / "new.safetensors"
    calibrate.main([f"--model={run}", f"--empty={empty_directory}", "--max-pfa=0.1", f"--out={output_path}"])
    stdout = capsys.readouterr().out
    original = thz_jax.load(run)
    calibrated = thz_jax.load(output_path)
    assert (run / "model.safetensors").read_bytes() == original_content
    assert compute_weights_checksum(calibrated.variables) == compute_weights_checksum(original.variables)
    assert calibrated.card.split_rule == original.card.split_rule is not None

    paths = [empty_directory / f"{index}.png" for index in range(EMPTY_SCAN_COUNT)]
    results = [result for result in calibrated.judge(paths) if not result.cause]
    alarm_count = sum(result.verdict == "ALARM" for result in results)
    top_scores = [result.scores.max() for result in results if len(result)]
    calibration = calibrated.card.calibration["accurate"]
    assert calibration.alarm_scores == pytest.approx(sorted(top_scores, reverse=True))
    assert calibration.clean_scans == len(results)
    assert alarm_count <= 0.1 * len(results)
    assert calibrated.operating_point.max_pfa == 0.1
    assert {mode_calibration.counted for mode_calibration in calibrated.card.calibration.values()} == {"new empty"}

    hit_scores = original.card.calibration["accurate"].hit_scores
    miss_count = calibration.threat_scans - sum(score >= calibrated.operating_point.threshold for score in hit_scores)
    assert f"missed {miss_count} of {calibration.threat_scans} threats" in calibrated.alarm_rule
    for fragment in (
        f"{alarm_count} of {len(results)} new empty",
        "computed from the stored val scores",
        "95% CI",
        "trained on the people in the threat scans",
        "not known whether the model was trained on the people in the new empty scans",
        "too few",
        "blank.png",
        "Duplicate scans skipped: 1.",
    ):
        assert fragment in stdout


def test_training_source_rebuilds_whole_card(run, voc, empty_directory, tmp_path):
    card, variables = read_model(run / "model.safetensors")
    uncalibrated_path = tmp_path / "uncalibrated.safetensors"
    save_model(uncalibrated_path, card.model_copy(update={"calibration": {}, "suitability": None}), variables)
    model = thz_jax.load(uncalibrated_path)
    with pytest.raises(InputError, match="has not finished"):
        model.calibrate(tmp_path / "new.safetensors", empty=empty_directory)
    assert model.calibrate(tmp_path / "new.safetensors", source=voc).card == card


def test_unseen_source_is_used_entirely_and_keeps_input_limits(run, tmp_path):
    voc_files = synthetic.generate_voc_files(8, seed=5)
    files_without_splits = {name: content for name, content in voc_files.items() if "ImageSets" not in name}
    source = write_files(tmp_path / "new", files_without_splits)
    original = thz_jax.load(run)
    calibrated = original.calibrate(tmp_path / "new.safetensors", source=source, max_pfa=0.3)
    ensemble = thz_jax.combine_models([run, run], tmp_path / "ensemble.safetensors", source, weights=[2, 1])
    for card in (calibrated.card, ensemble.card):
        calibration = card.calibration["accurate"]
        assert calibration.threat_scans + calibration.clean_scans == 16
        assert calibration.negative_subject_overlap == "unknown"
        assert card.suitability == original.card.suitability


def test_rejected_calibration_writes_no_file(run, voc, empty_directory, tmp_path):
    model = thz_jax.load(run)
    output_path = tmp_path / "new.safetensors"
    blank_directory = write_files(tmp_path / "blank", {"a.png": (empty_directory / "blank.png").read_bytes()})
    truncated_directory = shutil.copytree(empty_directory, tmp_path / "truncated")
    (truncated_directory / "3.png").write_bytes(b"\x89PNG")
    for path, options, message in (
        (output_path, {"empty": voc / "JPEGImages"}, "trained on 36 of these scans"),
        (output_path, {"empty": truncated_directory}, r"3\.png"),
        (output_path, {"empty": blank_directory}, "1 of the 1 empty scans are unsuitable"),
        (output_path, {"empty": tmp_path / "missing"}, "not a directory"),
        (output_path, {"empty": empty_directory, "max_pfa": 2}, "max_pfa must be a fraction"),
        (output_path, {}, "requires `empty`, `source`, or both"),
        (tmp_path / "new.onnx", {"empty": empty_directory}, "safetensors"),
        (run / "model.safetensors", {"empty": empty_directory}, "never overwritten"),
    ):
        with pytest.raises(InputError, match=message):
            model.calibrate(path, **options)
    assert not output_path.exists()


def patch_results(monkeypatch, change_result):
    """Makes `Model.judge` return `change_result(result)` in place of each result."""
    judge = Model.judge
    monkeypatch.setattr(Model, "judge", lambda self, files: map(change_result, judge(self, files)))


def test_threshold_with_negligible_recall_is_rejected_even_if_forced(run, empty_directory, tmp_path, monkeypatch):
    """This happens if the people in the supposedly empty scans carry objects."""
    patch_results(monkeypatch, lambda result: replace(result, scores=np.array([1.0])))
    with pytest.raises(InputError, match="recall would be negligible"):
        thz_jax.load(run).calibrate(tmp_path / "new.safetensors", empty=empty_directory, force=True)
    assert not list(tmp_path.iterdir())


def test_outlying_scan_is_named_and_rejected_unless_forced(run, empty_directory, tmp_path, monkeypatch, capsys):
    card, variables = read_model(run / "model.safetensors")
    scores = {"threat_scans": 50, "hit_scores": tuple(np.linspace(0.9, 0.4, 50).tolist()), "alarm_scores": (0.2,)}
    calibrations = {mode: calibration.model_copy(update=scores) for mode, calibration in card.calibration.items()}
    save_model(tmp_path / "old.safetensors", card.model_copy(update={"calibration": calibrations}), variables)
    patch_results(
        monkeypatch, lambda result: replace(result, scores=np.array([0.7 if result.path.stem == "4" else 0.1]))
    )

    output_path = tmp_path / "new.safetensors"
    flags = [f"--model={tmp_path / 'old.safetensors'}", f"--empty={empty_directory}", f"--out={output_path}"]
    with pytest.raises(InputError, match=r"(?s)misses from 0 to 30 of 50 threats.*4\.png \(score 0\.700\).*--force"):
        calibrate.main(flags)
    assert not output_path.exists()
    calibrate.main([*flags, "--force"])
    assert "4.png" in capsys.readouterr().err
    assert thz_jax.load(output_path).operating_point.threshold > 0.7


def test_drifted_scans_are_rejected_unless_forced(run, empty_directory, tmp_path, monkeypatch):
    """Only the drift check gets the blurred pixels, so that input validation does not reject them first."""
    patch_results(monkeypatch, lambda result: replace(result, pixels=gaussian_filter(result.pixels, 2)))
    model = thz_jax.load(run)
    output_path = tmp_path / "new.safetensors"
    with pytest.raises(InputError, match=r"empty scans show scanner drift.*0\.png"):
        model.calibrate(output_path, empty=empty_directory)
    assert not output_path.exists()
    assert model.calibrate(output_path, empty=empty_directory, force=True).path == output_path


def test_subset_of_training_set_keeps_statistics_and_views(run, tmp_path):
    files = dict(synthetic.generate_voc_files(30))
    train_fronts = [stem for stem in files["ImageSets/Main/train.txt"].decode().split() if "front" in stem]
    files["ImageSets/Main/train.txt"] = "\n".join(train_fronts[:6])
    source = write_files(tmp_path / "fronts", files)
    model = thz_jax.load(run)
    calibrated = model.calibrate(tmp_path / "calibrated.safetensors", source=source)
    ensemble = thz_jax.combine_models([run, run], tmp_path / "ensemble.safetensors", source, weights=np.array([2, 1]))
    assert ensemble.card.model.weights == (2, 1)
    for card in (calibrated.card, ensemble.card):
        assert card.views == ("front", "back")
        assert card.suitability == model.card.suitability
        assert card.scanner == model.card.scanner is not None


def test_file_that_appears_during_calibration_is_kept(run, voc, tmp_path, monkeypatch):
    output_path = tmp_path / "new.safetensors"
    load_eval_dataset = source_calibration.load_eval_dataset

    def load_and_compete(*args):
        output_path.write_text("theirs")
        return load_eval_dataset(*args)

    monkeypatch.setattr(source_calibration, "load_eval_dataset", load_and_compete)
    for write_model in (
        lambda: thz_jax.load(run).calibrate(output_path, source=voc),
        lambda: thz_jax.combine_models([run, run], output_path, voc, weights=[2, 1]),
    ):
        with pytest.raises(InputError, match="never overwritten"):
            write_model()
        assert output_path.read_text() == "theirs"
        output_path.unlink()
