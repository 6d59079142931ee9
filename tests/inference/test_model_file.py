import os
import pickle
import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

import thz_jax
from tests.quality.scan_variants import make_scans
from tests.support import make_detections, make_record, write_files
from tfds_thz.files.output import list_results
from tfds_thz.options import LATEST_SPLIT_RULE
from tfds_thz.source import AnnotatedSource
from thz_jax.evaluation.predictions import Predictions
from thz_jax.inference.ensemble import EnsembleMember, build_ensemble
from thz_jax.inference.model_file import get_model_name, read_model, resolve_model_path, round_trip_weights, save_model
from thz_jax.inference.quantization import compress_weights, decompress_weights, dequantize_weights, quantize_weights
from thz_jax.metrics.image_level import compute_outcomes
from thz_jax.metrics.operating_point import Calibration
from thz_jax.metrics.threshold_grid import compute_threshold_grid
from thz_jax.migrations.calibration import add_threat_scan_count
from thz_jax.training.settings import read_settings


def test_corrupt_foreign_and_newer_files_are_rejected(run, tmp_path):
    content = (run / "model.safetensors").read_bytes()
    path = tmp_path / "model.safetensors"
    bit_flipped_content = content[:-9] + bytes([content[-9] ^ 1]) + content[-8:]
    for invalid_content, message in (
        (content[:999], "corrupt"),
        (bit_flipped_content, "checksum"),
        (pickle.dumps(print), "not a thz-jax model"),
    ):
        path.write_bytes(invalid_content)
        with pytest.raises(thz_jax.InputError, match=message):
            thz_jax.load(path)
    card, variables = read_model(run / "model.safetensors")
    save_model(path, card.model_copy(update={"format_version": 99}), variables)
    with pytest.raises(thz_jax.InputError, match="format 99"):
        thz_jax.load(path)


def test_unknown_model_name_lists_valid_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(thz_jax.InputError, match=r"retinanet does not exist.*shipped, shipped_fast"):
        thz_jax.load("retinanet")


def test_nan_weights_raise_instead_of_clearing(run, voc):
    card, variables = read_model(run / "model.safetensors")
    variables["params"]["class_head"]["out"]["bias"] *= float("nan")
    with pytest.raises(thz_jax.InputError, match="outputs contain NaN"):
        thz_jax.Model(card, variables).detect(min(voc.glob("JPEGImages/*")))


def test_float16_kernels_halve_file_size_and_match_round_trip(run, tmp_path):
    card, variables = read_model(run / "model.safetensors")
    card = card.model_copy(update={"stored_kernels": "float16"})
    path = tmp_path / "model.safetensors"
    save_model(path, card, variables)
    assert path.stat().st_size < 0.6 * (run / "model.safetensors").stat().st_size

    _, loaded_variables = read_model(path)
    trees = (loaded_variables, round_trip_weights(card, variables), variables)
    for loaded, round_tripped, original in zip(*map(jax.tree.leaves, trees), strict=True):
        assert loaded.dtype == np.float32
        assert np.array_equal(loaded, round_tripped)
        np.testing.assert_allclose(loaded, original, rtol=1e-3 if loaded.ndim > 1 else 0, atol=1e-7)


def test_model_file_contains_no_local_paths(run, voc):
    content = (run / "model.safetensors").read_bytes()
    for directory in (run, voc, Path(thz_jax.__file__).parent):
        assert os.fsencode(directory) not in content


def test_trained_model_stores_split_rule(run):
    card, _ = read_model(run / "model.safetensors")
    assert card.format_version == 6
    assert card.split_rule == LATEST_SPLIT_RULE


def test_split_rule_of_format_5_file_is_unknown(tmp_path):
    with zipfile.ZipFile(Path(__file__).parents[1] / "stored/format_5.zip") as archive:
        card, _ = read_model(Path(archive.extract("trained_5/model.safetensors", tmp_path)))
    assert card.format_version == 5
    assert card.split_rule is None


@pytest.mark.parametrize(("member_rules", "expected"), [((2, 2), 2), ((2, 3), None), ((3, None), None)])
def test_ensemble_keeps_split_rule_if_members_agree(run, member_rules, expected):
    card, variables = read_model(run / "model.safetensors")
    members = [EnsembleMember("run", card.model_copy(update={"split_rule": rule}), variables) for rule in member_rules]
    ensemble_card, _ = build_ensemble(members)
    assert ensemble_card.split_rule == expected


@pytest.mark.parametrize(
    ("calibration", "expected_cause"),
    [
        (None, "its run has not finished"),
        (Calibration(clean_scans=50), "contained no threat"),
        (Calibration(clean_scans=50, threat_scans=40, hit_scores=(0.9,), alarm_scores=(0.8,)), "only 1 of the 40"),
        (Calibration(clean_scans=3, threat_scans=2, hit_scores=(0.9, 0.8), single_class_ap=0.013), "AP 1.3%"),
    ],
)
def test_model_that_failed_validation_never_returns_clear(run, calibration, expected_cause):
    card, variables = read_model(run / "model.safetensors")
    card = card.model_copy(update={"calibration": {"accurate": calibration} if calibration else {}})
    with pytest.warns(UserWarning, match=expected_cause):
        result = thz_jax.Model(card, variables, threshold=1).detect(make_scans(1, seed=0)[0])
    assert result.verdict == "UNSUITABLE"
    assert expected_cause in result.cause


def test_hit_among_many_false_positives_counts_as_chance_level():
    records = [make_record((0, 0, 0, 9, 9), id="threat"), make_record(id="clean")]
    false_positives = [(0, 0.99, left, 50, left + 4, 59) for left in range(0, 95, 5)]
    detections = [make_detections(*false_positives, (0, 0.9, 0, 0, 9, 9)), make_detections()]
    predictions = Predictions("", "val", records, detections, None, Calibration(), 0.02, frozenset(), None)
    calibration = predictions.compute_calibration()
    assert calibration.count_detected_threats(0.02) == 1
    assert calibration.single_class_ap == pytest.approx(1 / 20)
    assert calibration.has_negligible_recall(0.02)


def test_migration_recovers_threat_count_from_threshold_grid():
    records = [make_record((0, 0, 0, 9, 9), id=str(index)) for index in range(7)]
    records += [make_record(id=str(index)) for index in range(7, 12)]
    detections = [
        make_detections((0, 0.95, 0, 0, 9, 9)) if index in (0, 1, 8) else make_detections() for index in range(12)
    ]
    calibration = Calibration.from_outcomes(
        compute_outcomes(records, detections), compute_threshold_grid(records, detections, before_nms=True)
    )
    legacy_fields = calibration.model_dump(mode="json", exclude={"threat_scans"})
    assert add_threat_scan_count(legacy_fields)["threat_scans"] == calibration.threat_scans == 7


def test_model_without_input_limits_warns_once(run):
    card, variables = read_model(run / "model.safetensors")
    model = thz_jax.Model(card.model_copy(update={"suitability": None}), variables, threshold=1)
    scans = (make_scans(1, seed=0)[0], np.zeros((192, 96), np.uint8))
    with pytest.warns(UserWarning, match="run its training command again") as recorded_warnings:
        verdicts = [model.detect(scan).verdict for scan in scans]
    assert verdicts == ["clear", "UNSUITABLE"]
    assert len(recorded_warnings) == 1


def test_fast_selects_shipped_fast_only_by_default(run):
    assert get_model_name(resolve_model_path(None, fast=False)) == "shipped"
    assert get_model_name(resolve_model_path(None, fast=True)) == "shipped_fast"
    assert get_model_name(resolve_model_path("shipped", fast=True)) == "shipped"
    assert get_model_name(resolve_model_path(run, fast=True)) == "tiny"
    card, _ = read_model(resolve_model_path("shipped_fast"))
    assert "fast" in card.calibration


def test_int8_compression_is_lossless_and_optional():
    kernel = np.random.default_rng(0).normal(size=(3, 3, 64, 32)).astype(np.float32)
    quantized = quantize_weights({"kernel": kernel}, "int8")
    compressed = compress_weights(quantized)
    assert compressed["kernel"].nbytes < 0.95 * quantized["kernel"].nbytes
    np.testing.assert_equal(decompress_weights(compressed), quantized)
    np.testing.assert_equal(decompress_weights(quantized), quantized)


def test_int8_quantization_is_within_half_a_step_and_idempotent():
    rng = np.random.default_rng(0)
    kernel = (rng.normal(size=(3, 3, 8, 500)) * rng.lognormal(0, 3, 500)).astype(np.float32)
    kernel[..., 0] = 0
    bias = kernel[0, 0, 0]
    quantized = quantize_weights({"kernel": kernel, "bias": bias}, "int8")
    dequantized = dequantize_weights(quantized)
    assert quantized["kernel"].dtype == np.int8
    assert np.array_equal(dequantized["bias"], bias)
    assert (np.abs(dequantized["kernel"] - kernel) <= np.abs(kernel).max(axis=(0, 1, 2)) / 253).all()
    assert np.array_equal(dequantize_weights(quantize_weights(dequantized, "int8"))["kernel"], dequantized["kernel"])


@pytest.mark.parametrize("depth", [3, 500, 100_000])
def test_every_json_reader_handles_deep_nesting(tmp_path, depth):
    nested = "[" * depth + "]" * depth
    metadata = f'{{"crc32": 0, "card": {{"format_version": 1, "model": {nested}}}}}'
    safetensors.numpy.save_file({}, tmp_path / "model.safetensors", {"thz_jax": metadata})
    with pytest.raises(thz_jax.InputError, match="not a thz-jax model"):
        thz_jax.load(tmp_path / "model.safetensors")

    write_files(tmp_path, {"config.json": f'{{"train": {nested}}}', ".thz/written.jsonl": nested})
    with pytest.raises(thz_jax.InputError, match="is corrupt"):
        read_settings(tmp_path / "config.json")
    assert list_results(tmp_path) == {}

    write_files(tmp_path / "scans", {"a.png": "", "a.json": f'{{"images": {nested}, "annotations": []}}'})
    with pytest.raises(thz_jax.InputError, match=r"a\.json: not (valid COCO|well-formed JSON)"):
        AnnotatedSource(tmp_path / "scans").resolve_classes(None)
