import json
import os
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import onnx
import onnxruntime
import pytest
from jax.extend.mlir import deserialize_portable_artifact
from jax.interpreters.mlir import make_ir_context
from PIL import Image

import thz_jax
from tests.detectors.test_every_detector import SCAN_PIXELS, SMALL_DETECTOR_SETTINGS
from tests.quality.scan_variants import make_scans
from tests.support import make_random_variables
from tests.test_api import read_python_blocks
from thz_jax import export
from thz_jax.inference.export import make_input_spec
from thz_jax.inference.model_file import ModelCard, read_model, save_model
from thz_jax.quality import damage_network
from thz_jax.quality.damage_limit import NETWORK_VERSION, DamageLimit

SCAN = SCAN_PIXELS[1]
BORDER_PX = ((60, 8), (20, 84))


def run_onnx(path, scan):
    session = onnxruntime.InferenceSession(path)
    metadata = {name: json.loads(value) for name, value in session.get_modelmeta().custom_metadata_map.items()}
    return session.run(["boxes_xyxy", "scores", "labels", "verdict"], {"scan": scan}), metadata


def run_stablehlo(path, scan):
    exported = jax.export.deserialize(bytearray(path.read_bytes()))
    return exported.call(scan), json.loads(exported.fun_name)


RUNNERS = {"onnx": run_onnx, "stablehlo": run_stablehlo}


def check_export_matches_model(model_path, file_format, scan, tmp_path, atol):
    export_path = tmp_path / "exported"
    height, width = scan.shape
    export.main(
        [
            f"--model={model_path}",
            f"--format={file_format}",
            f"--out={export_path}",
            f"--size={height}x{width}",
            f"--dtype={scan.dtype}",
        ]
    )
    (boxes_xyxy, scores, labels, verdict_index), metadata = RUNNERS[file_format](export_path, scan)
    model = thz_jax.load(model_path, scan_size_hw=scan.shape)
    result = model.detect(scan)
    expected = result.take(slice(2))
    np.testing.assert_allclose(scores[:2], expected.scores, atol=atol)
    np.testing.assert_allclose(boxes_xyxy[:2], expected.boxes_xyxy, atol=200 * atol)
    assert labels[:2].tolist() == expected.labels.tolist()
    assert metadata["verdicts"][verdict_index] == result.verdict
    assert metadata["format_version"] == 2
    assert metadata["classes"] == list(model.classes)
    assert metadata["operating_point"] == model.operating_point.model_dump()

    content = export_path.read_bytes()
    for directory in (tmp_path, model_path, Path(thz_jax.__file__).parent, Path(jax.__file__).parent):
        assert os.fsencode(directory) not in content


@pytest.mark.parametrize("file_format", RUNNERS)
def test_retinanet_export_handles_12_bit_scan_of_other_size(run, tmp_path, file_format):
    scan = (SCAN * np.uint16(13)).repeat(2, axis=0).repeat(2, axis=1)[:, :180]
    check_export_matches_model(run, file_format, scan, tmp_path, atol=3e-3)


@pytest.mark.parametrize("file_format", RUNNERS)
@pytest.mark.parametrize("small_settings", SMALL_DETECTOR_SETTINGS[1:], ids=lambda settings: settings.kind)
def test_export_of_other_detectors_matches_model(tmp_path, small_settings, file_format):
    settings = small_settings.model_copy(update={"min_score": 0})
    card = ModelCard(model=settings, classes=("a", "ü"), input_hw=SCAN.shape, step=0, trained_on=())
    save_model(tmp_path / "model.safetensors", card, make_random_variables(settings.build(2)))
    check_export_matches_model(tmp_path, file_format, SCAN, tmp_path, atol=1e-4)


@pytest.mark.parametrize(
    ("file_format", "batch_size", "padding"), [("onnx", 4, BORDER_PX), ("stablehlo", 4, BORDER_PX), ("onnx", 1, 0)]
)
def test_batch_export_matches_single_scan_export(run, examples, tmp_path, file_format, batch_size, padding):
    alarm_scan, clear_scan = (np.asarray(Image.open(result.path)) for result in examples)
    scans = np.stack([np.pad(scan, padding) for scan in (alarm_scan, clear_scan, 0 * clear_scan, alarm_scan)])
    scans[3] = np.roll(scans[3], (-30, 40), axis=(0, 1))  # another crop window than that of the first scan
    scans = scans[:batch_size]
    height, width = scans.shape[1:]
    flags = [f"--model={run}", f"--format={file_format}", f"--size={height}x{width}"]
    export.main([*flags, f"--out={tmp_path / 'single'}"])
    export.main([*flags, f"--out={tmp_path / 'batch'}", f"--batch-size={batch_size}"])

    batch_outputs, batch_metadata = RUNNERS[file_format](tmp_path / "batch", scans)
    assert batch_outputs[3].tolist() == [1, 0, 2, 1][:batch_size]
    for index, scan in enumerate(scans):
        expected_outputs, metadata = RUNNERS[file_format](tmp_path / "single", scan)
        for actual, expected, atol in zip(batch_outputs, expected_outputs, (1e-3, 1e-5, 0, 0), strict=True):
            np.testing.assert_allclose(actual[index], expected, atol=atol, strict=True)
    assert metadata["batch_size"] is None
    assert batch_metadata == {**metadata, "batch_size": batch_size}


@pytest.mark.parametrize("batch_size", [0, -1, 2.0, "2", True])
def test_invalid_batch_size_is_rejected(batch_size):
    with pytest.raises(thz_jax.InputError, match="batch_size must be a positive integer"):
        make_input_spec((192, 96), "uint8", batch_size)


def test_onnx_verdicts_match_python(run, examples, tmp_path, monkeypatch, capfd):
    model = thz_jax.load(run, scan_size_hw=(260, 200))
    session = onnxruntime.InferenceSession(model.export(tmp_path / "thz.onnx"))
    assert "onnxruntime" not in capfd.readouterr().err, "the export must load without warnings"
    alarm_scan, clear_scan = (np.asarray(Image.open(result.path)) for result in examples)
    unpadded_scans = (alarm_scan, clear_scan, alarm_scan // 2, np.zeros_like(clear_scan))
    scans = [np.pad(scan, BORDER_PX) for scan in unpadded_scans]
    results = model.detect(scans)
    assert [result.verdict for result in results] == ["ALARM", "clear", "ALARM", "UNSUITABLE"]
    for scan, result in zip(scans, results, strict=True):
        boxes_xyxy, _, _, verdict_index = session.run(None, {"scan": scan})
        assert ("clear", "ALARM", "UNSUITABLE")[verdict_index] == result.verdict
        if result.verdict == "ALARM":
            np.testing.assert_allclose(boxes_xyxy[0], result.boxes_xyxy[0], atol=0.1)

    monkeypatch.chdir(tmp_path)
    printed_values = []
    exec(read_python_blocks("export.md")[0], {"scan": scans[3], "print": printed_values.append})
    assert printed_values == ["UNSUITABLE"]
    assert {opset.domain: opset.version for opset in onnx.load("thz.onnx").opset_import} == {"": 23}


def test_documented_stablehlo_example_writes_portable_artifact(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    thz_jax.load(run).export("thz.stablehlo")
    printed_values = []
    exec(read_python_blocks("export.md")[1], {"scan": np.zeros((192, 96), np.uint8), "print": printed_values.append})
    assert printed_values == ["UNSUITABLE"]
    with make_ir_context() as context:
        module = deserialize_portable_artifact(Path("thz.mlirbc").read_bytes(), context)
    assert re.search(r"@main\(%arg0: tensor<i32>.*%arg1: tensor<192x96xui8>", str(module))
    assert jax.export.deserialize(bytearray(Path("thz.stablehlo").read_bytes())).platforms == ("cpu", "cuda", "tpu")


@pytest.mark.parametrize("file_format", RUNNERS)
def test_export_applies_damage_threshold(run, tmp_path, file_format):
    """The threshold lies between the scores of two valid scans, so the test holds for any weights."""
    network = damage_network.load_damage_network()
    scored_scans = [(network.compute_score(scan, scan.shape), scan) for scan in make_scans(6, seed=3)]
    (low_score, low_scan), *_, (high_score, high_scan) = sorted(scored_scans, key=lambda pair: pair[0])
    limit = DamageLimit(network_version=NETWORK_VERSION, threshold=(low_score + high_score) / 2)
    card, variables = read_model(run / "model.safetensors")
    card = card.model_copy(update={"suitability": card.suitability.model_copy(update={"damage": limit})})
    model = thz_jax.Model(card, variables, threshold=1)
    export_path = model.export(tmp_path / f"thz.{file_format}")
    for scan, expected_verdict in ((low_scan, "clear"), (high_scan, "UNSUITABLE")):
        (*_, verdict_index), metadata = RUNNERS[file_format](export_path, scan)
        assert metadata["verdicts"][verdict_index] == model.predict_one(scan).verdict == expected_verdict


def test_onnx_export_accepts_unnormalized_float_scans(run, examples, tmp_path):
    export.main([f"--model={run}", "--dtype=float32", f"--out={tmp_path / 'thz.onnx'}"])
    model = thz_jax.load(run)
    alarm_scan, clear_scan = (np.asarray(Image.open(result.path)) * np.float32(16.06) for result in examples)
    is_faulty_column = np.arange(96) // 2 == 24
    for scan, expected_onnx_verdict, expected_python_verdict in (
        (alarm_scan, "ALARM", "ALARM"),
        (clear_scan, "clear", "clear"),
        (np.where(is_faulty_column, np.float32(0), clear_scan), "UNSUITABLE", "UNSUITABLE"),
        (np.where(is_faulty_column, np.float32(np.nan), clear_scan), "UNSUITABLE", "UNREADABLE"),
        (clear_scan - 2000, "UNSUITABLE", "UNREADABLE"),
    ):
        (_, scores, _, verdict_index), metadata = run_onnx(tmp_path / "thz.onnx", scan)
        result = model.predict_one(scan)
        assert metadata["verdicts"][verdict_index] == expected_onnx_verdict
        assert result.verdict == expected_python_verdict
        if len(result.scores):
            assert scores[0] == pytest.approx(result.scores[0], abs=1e-3)
    assert metadata["scan_dtype"] == "float32"


def test_export_does_not_overwrite_other_files(run, examples, tmp_path):
    scan_path = Path(shutil.copy(examples[0].path, tmp_path))
    for output_path, message in ((scan_path, "cannot overwrite"), (run / "model.safetensors", "trained model")):
        original_content = output_path.read_bytes()
        with pytest.raises(thz_jax.InputError, match=message):
            export.main([f"--model={run}", "--format=onnx", f"--out={output_path}"])
        assert output_path.read_bytes() == original_content
