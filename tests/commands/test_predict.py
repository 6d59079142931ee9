import io
import json
import logging
import shutil
from typing import Literal

import numpy as np
import pytest
from PIL import Image, ImageColor

import thz_jax
from tests.support import CLASSES_FLAG, run_python, write_files
from tfds_thz.__main__ import main as tfds_main
from tfds_thz.files.csv_io import read_csv
from thz_jax import predict
from thz_jax.api.prediction import predict_files
from thz_jax.detectors.compact import CompactSettings
from thz_jax.inference import trace_cache
from thz_jax.inference.drawing import ALARM_COLOUR
from thz_jax.inference.programs import DeviceOutput
from thz_jax.nets.resnet import ResNetSettings
from thz_jax.quality.damage_limit import DamagePeak
from thz_jax.structures.batch import ScoredBoxes


def read_verdicts(output_directory, name="verdicts.csv"):
    return [row["verdict"] for row in read_csv(output_directory / name)]


def read_detections(output_directory, image_id):
    rows = json.loads((output_directory / "detections.json").read_text())
    return [row for row in rows if row["image_id"] == image_id]


def encode_image(pixels, file_format="PNG", **options):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, file_format, **options)
    return buffer.getvalue()


def run_predict(model, output_directory, *arguments):
    """Runs `thz predict` in this process, and returns its exit code."""
    return predict.main([f"--model={model}", f"--out={output_directory}", *map(str, arguments)])


def test_scores_depend_only_on_pixels(run, examples, tmp_path):
    expected = examples[0]
    image = Image.open(expected.path)
    renamed_file = tmp_path / "S_N_F1_clean.BMP"
    image.convert("RGB").save(renamed_file)
    for result in thz_jax.load(run).detect([renamed_file, np.asarray(image), image]):
        np.testing.assert_allclose(result.scores, expected.scores, atol=1e-5)


def test_unreadable_file_is_reported_and_never_clear(run, examples, clear_pngs, tmp_path, capsys):
    files = {
        "a_back.png": clear_pngs[0],
        "a_front.png": examples[0].path.read_bytes(),
        "b_back.png": clear_pngs[1][:99],
        "b_front.png": clear_pngs[2],
        "c_back.png": clear_pngs[3],
        "._a.png": "x",
    }
    input_directory = write_files(tmp_path / "in", files)
    output_directory = tmp_path / "out"
    assert run_predict(run, output_directory, "--people=names", input_directory, input_directory / "missing.png") == 1
    assert read_verdicts(output_directory) == ["clear", "ALARM", "UNREADABLE", "clear", "clear", "UNREADABLE"]
    assert read_verdicts(output_directory, "people.csv") == ["ALARM", "UNREADABLE", "INCOMPLETE", "UNREADABLE"]
    captured = capsys.readouterr()
    assert "b_back.png: UNREADABLE" in captured.err
    assert "a_front.png: ALARM" in captured.out
    scores = [row["score"] for row in read_detections(output_directory, "a_front")]
    assert scores == pytest.approx(examples[0].scores, abs=1e-5)


def test_person_with_missing_view_is_incomplete(run, examples, tmp_path, capsys):
    scan_file = write_files(tmp_path, {"eve_front.png": examples[1].path.read_bytes()}) / "eve_front.png"
    output_directory = tmp_path / "out"
    assert run_predict(run, output_directory, scan_file, "--people=names") == 1
    assert capsys.readouterr().out.endswith("eve (1 view, lacks back): INCOMPLETE\n")
    assert run_predict(run, output_directory, scan_file, "--views=front") == 0
    assert read_verdicts(output_directory, "people.csv") == ["clear"]


def test_predict_files_counts_inconclusive_results_and_can_be_silenced(run, examples, tmp_path, capsys, caplog):
    input_directory = write_files(tmp_path / "in", {"a_front.png": examples[1].path.read_bytes(), "b_front.png": "x"})
    with caplog.at_level(logging.ERROR, logger="thz_jax"):
        inconclusive_count = predict_files([str(input_directory)], tmp_path / "out", run, views=("front", "back"))
    assert read_verdicts(tmp_path / "out", "people.csv") == ["INCOMPLETE", "UNREADABLE"]
    assert inconclusive_count == 2, "one unreadable scan and one incomplete person"
    assert capsys.readouterr() == ("", "")


def test_file_name_cannot_inject_an_output_line(run, examples, tmp_path, capsys):
    file_names = ["a.png: clear\nb.png", "c.png: clear\r\x1b[2K\u2028.png", "caf\udce9.png"]
    input_directory = write_files(tmp_path / "in", dict.fromkeys(file_names, examples[0].path.read_bytes()))
    output_directory = tmp_path / "out"
    assert run_predict(run, output_directory, "--people=names", "--views=1", input_directory) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 6
    assert all(line.isprintable() and "ALARM" in line for line in lines)
    for csv_name in ("verdicts.csv", "people.csv"):
        assert len((output_directory / csv_name).read_text().splitlines()) == 4
    assert [file.name.isprintable() for file in output_directory.glob("outlines/*")] == [True] * 3


def test_inputs_with_the_same_stem_get_distinct_ids(run, examples, tmp_path):
    file_names = ("x/scan.png", "x/scan.jpg", "y/scan.png")
    write_files(tmp_path, dict.fromkeys(file_names, examples[0].path.read_bytes()))
    for _ in range(2):  # the second call must not read the output images of the first as scans
        assert run_predict(run, tmp_path / "out", tmp_path, tmp_path / "x") == 0
    image_ids = {row["image_id"] for row in json.loads((tmp_path / "out/detections.json").read_text())}
    assert image_ids == {f"./{name}" for name in file_names}
    assert len(list(tmp_path.glob("out/outlines/*"))) == 3


def test_output_images_contain_the_scan_only_with_draw_on_scan(run, examples, tmp_path):
    file_names = ("alarm.png", "clear.png")
    for result, file_name in zip(examples, file_names, strict=True):
        shutil.copy(result.path, tmp_path / file_name)
    run_predict(run, tmp_path / "out", tmp_path, "--draw-on-scan")
    assert Image.open(tmp_path / "out/on_scans/alarm.png").size == (96, 192)
    run_predict(run, tmp_path / "out", tmp_path)
    assert not list(tmp_path.glob("out/on_scans/*"))

    alarm_outline, clear_outline = (np.asarray(Image.open(tmp_path / "out/outlines" / name)) for name in file_names)
    assert len(np.unique(clear_outline.reshape(-1, 3), axis=0)) == 2, "only the background and the body colour"
    difference = alarm_outline.astype(int) - clear_outline
    opaque_difference = np.subtract(ImageColor.getrgb(ALARM_COLOUR), clear_outline)
    alpha = difference[..., 1:2] / opaque_difference[..., 1:2]
    assert (alpha.min(), alpha.max(), np.median(alpha)) == (0, 1, 0)
    np.testing.assert_allclose(difference, alpha * opaque_difference, atol=3, err_msg="only the alarm colour is added")


def test_unsuitable_image_is_never_clear(run, examples, tmp_path, capsys):
    alarm_pixels, clear_pixels = (np.asarray(Image.open(result.path)) for result in examples)
    files = {
        "a/black.png": encode_image(np.zeros_like(clear_pixels)),
        "a/valid.png": encode_image(clear_pixels),
        "b/padded.png": encode_image(np.pad(alarm_pixels, ((40, 10), (100, 70)))),
        "c/cropped.png": encode_image(alarm_pixels[:-25]),
    }
    input_directory = write_files(tmp_path / "in", files)
    output_directory = tmp_path / "out"
    assert run_predict(run, output_directory, "--people=folders", input_directory) == 1
    assert read_verdicts(output_directory) == ["UNSUITABLE", "clear", "ALARM", "ALARM"]
    assert read_verdicts(output_directory, "people.csv") == ["UNSUITABLE", "ALARM", "ALARM"]
    assert "black.png: UNSUITABLE the image is blank" in capsys.readouterr().out
    assert "too wide for its height" in read_csv(output_directory / "verdicts.csv")[3]["detail"]
    outlines_directory = output_directory / "outlines"
    assert (outlines_directory / "black.png").read_bytes() != (outlines_directory / "valid.png").read_bytes()
    top_detection = read_detections(output_directory, "padded")[0]
    assert top_detection["bbox"][:2] == pytest.approx(examples[0].boxes_xyxy[0, :2] + (100, 40), abs=0.02)


def test_no_view_is_skipped_silently(run, examples, clear_pngs, tmp_path):
    alarm_pixels = np.asarray(Image.open(examples[0].path))
    npy_buffer = io.BytesIO()
    np.save(npy_buffer, alarm_pixels.astype(np.uint16) * 16)
    back_files = {
        "1/back.jfif": encode_image(alarm_pixels, "JPEG", quality=98),
        "2/back.webp": encode_image(alarm_pixels, "WEBP", lossless=True),
        "3/back": encode_image(alarm_pixels),
        "4/back.npy": npy_buffer.getvalue(),
        "5/back.dcm": bytes(128) + b"DICM",
    }
    ignored_files = dict.fromkeys(("6/front.xml", "6/notes.txt", "6/Thumbs.db", "6/.DS_Store"), "x")
    front_files = {f"{person}/front.png": content for person, content in enumerate(clear_pngs, 1)}
    input_directory = write_files(tmp_path / "in", back_files | ignored_files | front_files)
    assert run_predict(run, tmp_path / "out", "--people=folders", input_directory) == 1
    people = [(row["views"], row["verdict"]) for row in read_csv(tmp_path / "out/people.csv")]
    assert people == [*[("2", "ALARM")] * 4, ("2", "UNREADABLE"), ("1", "INCOMPLETE")]


def test_resized_scan_is_clear_only_at_the_stated_scan_size(run, examples, tmp_path):
    scan_file = tmp_path / "scan.png"
    Image.open(examples[1].path).resize((192, 384), Image.Resampling.BICUBIC).save(scan_file)
    assert run_predict(run, tmp_path / "out", scan_file) == 1
    assert "--scan-size=" in read_csv(tmp_path / "out/verdicts.csv")[0]["detail"]
    assert run_predict(run, tmp_path / "out", "--scan-size=384x192", scan_file) == 0
    assert read_verdicts(tmp_path / "out") == ["clear"]


def test_threshold_override_is_applied_and_reported(run, examples, tmp_path, capsys):
    assert run_predict(run, tmp_path, "--threshold=1", examples[0].path) == 0
    (row,) = read_csv(tmp_path / "verdicts.csv")
    assert row["verdict"] == "clear"
    assert "overrides" in row["detail"]
    assert "overrides" in capsys.readouterr().err
    model_info = json.loads((tmp_path / "model.json").read_text())
    misses = model_info["operating_point"].pop("calibration_rates")["misses"]
    assert (misses["rate"], misses["ci95_high"], misses["people_in_training"]) == (1, 1, "all")
    assert model_info["operating_point"] == {"threshold": 1, "max_pfa": None, "overridden": True}
    assert model_info["precision"] == thz_jax.load(run).precision


def test_earlier_results_are_removed_even_if_the_call_fails(run, examples, tmp_path):
    output_directory = write_files(tmp_path / "out", {"outlines/user.png": "x"})
    for result in examples:
        run_predict(run, output_directory, result.path)
    assert {file.name for file in output_directory.glob("outlines/*")} == {"user.png", examples[1].path.name}
    with pytest.raises(thz_jax.InputError, match=r"plug-in .* failed"):
        predict.main([f"--plugin={tmp_path / 'missing.py'}", f"--out={output_directory}", str(examples[0].path)])
    assert [file.name for file in output_directory.rglob("*.*") if ".thz" not in file.parts] == ["user.png"]


@pytest.mark.parametrize("annotation_format", ["voc", "coco", "yolo"])
def test_preannotations_round_trip(run, examples, tmp_path, annotation_format):
    files = {
        "x/scan.png": examples[0].path.read_bytes(),
        "y/scan.png": examples[1].path.read_bytes(),
        "black.png": encode_image(np.zeros((192, 96), np.uint8)),
    }
    input_directory = write_files(tmp_path / "data/images", files)
    run_predict(run, tmp_path / "out", f"--labels={annotation_format}", input_directory)
    (input_directory / "black.png").unlink()  # so that `inspect` fails if this unsuitable scan was annotated
    shutil.copytree(tmp_path / "out/labels", tmp_path / "data", dirs_exist_ok=True)
    tfds_main(["inspect", str(tmp_path / "data"), CLASSES_FLAG, f"--coco={tmp_path / 'coco.json'}"])
    coco = json.loads((tmp_path / "coco.json").read_text())
    expected = examples[0].alarms
    assert len(coco["images"]) == 2
    assert [annotation["category_id"] - 1 for annotation in coco["annotations"]] == expected.labels.tolist()
    boxes_xywh = np.array([annotation["bbox"] for annotation in coco["annotations"]])
    boxes_xyxy = np.hstack([boxes_xywh[:, :2], boxes_xywh[:, :2] + boxes_xywh[:, 2:]])
    np.testing.assert_allclose(boxes_xyxy, expected.boxes_xyxy, atol=0.03)


def test_trace_cache_is_keyed_by_settings_and_shape_and_ignores_corrupt_entries(tmp_path):
    traced_factors = []

    def call_cached(factor, inputs):
        def multiply(values):
            traced_factors.append(factor)
            return DeviceOutput(ScoredBoxes(values * factor, values, values), None, DamagePeak(values, values))

        return trace_cache.cache_trace(multiply, str(factor), tmp_path)(inputs).detections.boxes_xyxy.tolist()

    short_input = np.ones(1, np.float32)
    long_input = np.ones(2, np.float32)
    assert call_cached(2, short_input) == [2]
    assert call_cached(2, short_input) == [2]
    assert call_cached(3, short_input) == [3]
    assert call_cached(2, long_input) == [2, 2]
    assert traced_factors == [2, 3, 2]
    for file in tmp_path.iterdir():
        file.write_bytes(file.read_bytes()[:-9])
    assert call_cached(2, short_input) == [2]
    assert traced_factors == [2, 3, 2, 2]


def test_trace_cache_excludes_plugin_backbones():
    class PluginBackboneSettings(ResNetSettings):
        kind: Literal["uncached_backbone"] = "uncached_backbone"

    assert trace_cache.is_builtin(CompactSettings())
    assert not trace_cache.is_builtin(CompactSettings(backbone=PluginBackboneSettings()))


def test_predict_does_not_import_training_dependencies(run, examples, tmp_path):
    process = run_python(
        "-X", "importtime", "-m", "thz_jax", "predict", f"--model={run}", f"--out={tmp_path}", examples[0].path
    )
    imported_modules = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert process.returncode == 0
    assert "ALARM" in process.stdout
    assert "jax" in imported_modules
    assert not imported_modules & {"tensorflow_datasets", "grain", "orbax", "matplotlib"}
