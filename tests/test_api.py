import gc
import io
import json
import re
import shutil
import signal
import threading
import tomllib
import weakref
from pathlib import Path
from unittest.mock import create_autospec

import jax
import numpy as np
import pytest
from PIL import Image

import thz_jax
from tests.quality.scan_variants import make_scans, resize_scan
from tests.support import TINY_OVERRIDES
from thz_jax.inference import programs
from thz_jax.inference.model_file import read_model, save_model

REPOSITORY_ROOT = Path(__file__).parents[1]
SCANS = make_scans(5, seed=3)
CLEAN_SCAN = SCANS[0]
THREAT_SCAN = SCANS[2]


def read_python_blocks(page):
    """Returns the Python code blocks of a page under docs/."""
    return re.findall(r"```python\n(.*?)```", (REPOSITORY_ROOT / "docs" / page).read_text(), re.DOTALL)


def get_process_state():
    """Returns the process-wide state that the API must leave unchanged, and that can be compared for equality."""
    return {
        "signal_handlers": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "jax_config": dict(jax.config.values),
    }


def list_new_non_daemon_threads(previous_threads):
    return [thread for thread in threading.enumerate() if thread not in previous_threads and not thread.daemon]


@pytest.fixture(scope="module")
def model(run):
    return thz_jax.load(run)


def test_every_input_type_gives_same_result(model, tmp_path):
    expected = model.detect(THREAT_SCAN)
    path = tmp_path / "scan.png"
    Image.fromarray(THREAT_SCAN).save(path)
    content = path.read_bytes()
    for scan in (
        str(path),
        content,
        memoryview(content),
        io.BytesIO(content),
        Image.open(path),
        jax.numpy.asarray(THREAT_SCAN),
        THREAT_SCAN[..., None],
        THREAT_SCAN.astype(np.uint16) * 16,
        THREAT_SCAN / 2550,
    ):
        result = model.detect(scan)
        assert result.verdict == "ALARM"
        assert np.array_equal(result.boxes_xyxy, expected.boxes_xyxy)


def test_batch_input_returns_list(model):
    expected_verdicts = [model.detect(scan).verdict for scan in SCANS]
    assert set(expected_verdicts) == {"ALARM", "clear"}
    for batch in (np.stack(SCANS), np.stack(SCANS)[..., None], iter(SCANS)):
        assert [result.verdict for result in model.detect(batch)] == expected_verdicts
    assert model.detect([]) == []


@pytest.mark.parametrize("invalid_input", [b"no image", "missing.png", None, 3, np.zeros(7), [CLEAN_SCAN, b""]])
def test_invalid_input_raises_input_error(model, invalid_input):
    with pytest.raises(thz_jax.InputError):
        model.detect(invalid_input)


def test_judge_continues_after_unreadable_scans(model):
    verdicts = [result.verdict for result in model.judge([b"", THREAT_SCAN, b"", b"", CLEAN_SCAN, b""])]
    assert verdicts == ["UNREADABLE", "ALARM", "UNREADABLE", "UNREADABLE", "clear", "UNREADABLE"]


def test_judge_accepts_every_input_that_detect_accepts(model, tmp_path):
    path = tmp_path / "scan.png"
    image = Image.fromarray(THREAT_SCAN)
    image.save(path)
    content = path.read_bytes()
    for scans in (str(path), path, tmp_path, content, io.BytesIO(content), image, THREAT_SCAN, THREAT_SCAN[None]):
        assert [result.verdict for result in model.judge(scans)] == ["ALARM"]
    assert [result.verdict for result in model.judge("missing.png")] == ["UNREADABLE"]


def test_paths_expand_home_directory(run, voc, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "run").symlink_to(run)
    (tmp_path / "voc").symlink_to(voc)
    path = tmp_path / "scans/a.png"
    path.parent.mkdir()
    Image.fromarray(THREAT_SCAN).save(path)

    model = thz_jax.load("~/run")
    results = [model.detect("~/scans/a.png"), *model.detect("~/scans"), *model.detect([Path("~/scans/a.png")])]
    results += [*model.judge("~/scans"), *model.judge(["~/scans/a.png"])]
    assert [(result.path, result.verdict) for result in results] == [(path, "ALARM")] * 5
    assert model.predict_one("~no-such-user/a.png").verdict == "UNREADABLE"
    assert model.evaluate("~/voc", "val") == model.evaluate(voc, "val")


def test_listed_file_under_directory_named_tilde_is_not_expanded(model, tmp_path, monkeypatch):
    for directory, scan in ((tmp_path / "home", CLEAN_SCAN), (tmp_path / "scans/~", THREAT_SCAN)):
        directory.mkdir(parents=True)
        Image.fromarray(scan).save(directory / "a.png")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "scans")
    assert [result.verdict for result in model.detect(".")] == ["ALARM"]


def test_scan_of_other_size_can_alarm_but_is_clear_only_if_stated(run, model):
    scans = [resize_scan(scan, 384, 192) for scan in (THREAT_SCAN, CLEAN_SCAN)]
    results = model.detect(scans)
    assert [result.verdict for result in results] == ["ALARM", "UNSUITABLE"]
    assert "--scan-size=384x192" in results[1].cause
    stated_model = thz_jax.load(run, scan_size_hw=np.array([384, 192]))
    assert [result.verdict for result in stated_model.detect(scans)] == ["ALARM", "clear"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scan_size_hw": "880x335"}, "scan_size_hw must be .* got '880x335'"),
        ({"scan_size_hw": (880, 0)}, "scan_size_hw must be a positive"),
        ({"scan_size_hw": 880}, "scan_size_hw must be .* got 880"),
        ({"threshold": 2}, "threshold must be .* got 2"),
        ({"threshold": float("nan")}, "threshold must be .* got nan"),
        ({"threshold": 0.5, "max_pfa": 0.1}, "mutually exclusive"),
        ({"precision": "half"}, "precision must be .* got 'half'"),
    ],
)
def test_invalid_load_options_raise_input_error(run, options, message):
    with pytest.raises(thz_jax.InputError, match=message):
        thz_jax.load(run, **options)


def test_result_repr_json_and_plot(model, tmp_path):
    Image.fromarray(THREAT_SCAN).save(tmp_path / "scan.png")
    (result,) = model.detect(tmp_path)
    assert re.fullmatch(r"<ScanResult scan.png: ALARM .{10,90}>", repr(result))
    assert len(repr(model)) < 100

    serialized = json.loads(result.to_json())
    assert serialized["verdict"] == "ALARM"
    assert serialized["alarms"][0]["box_xyxy"] == result.alarms.boxes_xyxy[0].tolist()
    assert [box["name"] for box in serialized["detections"]] == result.names

    scan_plot = np.asarray(result.plot(on_scan=True))
    assert (scan_plot[..., 0] == THREAT_SCAN).mean() > 0.5
    outline_plot = np.asarray(result.plot())
    non_red_pixels = outline_plot[outline_plot[..., 0] <= outline_plot[..., 2]]
    assert len(np.unique(non_red_pixels, axis=0)) < 40, "the outline must not show the scan's speckle"


def test_bfloat16_verdicts_match_float32(run):
    float32_model = thz_jax.load(run, precision="float32")
    bfloat16_model = thz_jax.load(run, precision="bfloat16")
    assert (float32_model.precision, bfloat16_model.precision) == ("float32", "bfloat16")
    float32_results = float32_model.detect(SCANS)
    bfloat16_results = bfloat16_model.detect(SCANS)
    for expected, actual in zip(float32_results, bfloat16_results, strict=True):
        assert actual.verdict == expected.verdict
        assert actual.scores.max(initial=0) == pytest.approx(expected.scores.max(initial=0), abs=0.05)
    assert not np.array_equal(float32_results[2].scores, bfloat16_results[2].scores)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the default on an accelerator is always bfloat16")
@pytest.mark.parametrize(
    ("has_bf16_instructions", "matmul_precision", "expected"),
    [(True, None, "bfloat16"), (False, None, "float32"), (True, "highest", "float32")],
)
def test_auto_precision_on_cpu(run, monkeypatch, has_bf16_instructions, matmul_precision, expected):
    monkeypatch.setattr("thz_jax.devices.precision.__cpu_features__", {"AVX512BF16": has_bf16_instructions})
    with jax.default_matmul_precision(matmul_precision):
        assert thz_jax.load(run).precision == expected


def test_nothing_compiles_after_warm_up(run, caplog, monkeypatch):
    monkeypatch.setattr(programs, "get_shared_programs", programs.build_programs)
    model = thz_jax.load(run)
    with jax.log_compiles():
        model.warm_up()
        assert "Compiling" in caplog.text
        caplog.clear()
        for scan_count in (1, 2, 5, 40):
            assert len(model.detect([CLEAN_SCAN] * scan_count)) == scan_count
    assert "Compiling" not in caplog.text


def test_model_is_garbage_collected_and_its_program_is_reused(run, caplog):
    model = thz_jax.load(run)
    original_scores = model.detect(THREAT_SCAN).scores
    model_reference = weakref.ref(model)
    scaled_model = thz_jax.Model(model.card, jax.tree.map(lambda weight: 1.01 * weight, model.variables))
    del model
    gc.collect()
    assert model_reference() is None
    with jax.log_compiles():
        assert not np.array_equal(scaled_model.detect(THREAT_SCAN).scores, original_scores)
    assert "Compiling" not in caplog.text


def test_fit_recalibrates_finished_run(run, voc, tmp_path):
    run_copy = shutil.copytree(run, tmp_path / "run")
    card, variables = read_model(run_copy / "model.safetensors")
    save_model(run_copy / "model.safetensors", card.model_copy(update={"suitability": None}), variables)
    previous_state = get_process_state()
    previous_threads = threading.enumerate()

    model = thz_jax.fit("demo", run_copy, {**TINY_OVERRIDES, "data.source": voc, "train.batch_size": 4})

    assert get_process_state() == previous_state
    assert list_new_non_daemon_threads(previous_threads) == []
    assert model.card.suitability == card.suitability is not None
    assert model.evaluate(voc, "val") == json.loads((run_copy / "eval/val/metrics.json").read_text())


def test_interrupted_fit_installs_no_signal_handler_and_leaves_no_thread(voc, tmp_path, monkeypatch):
    previous_state = get_process_state()
    previous_threads = threading.enumerate()
    states_during_training = []

    def record_state_and_interrupt(monitor, loss):
        states_during_training.append(get_process_state())
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr("thz_jax.training.monitor.TrainingMonitor.record_step", record_state_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        thz_jax.fit("demo", tmp_path, {**TINY_OVERRIDES, "data.source": voc, "train.batch_size": 4})

    assert states_during_training == [previous_state]
    assert get_process_state() == previous_state
    assert list_new_non_daemon_threads(previous_threads) == []


def test_documented_examples_run(model, voc, tmp_path, monkeypatch, capsys):
    """The tiny model replaces both the shipped model and the result of training."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(thz_jax, "load", lambda: model)
    monkeypatch.setattr(thz_jax, "fit", create_autospec(thz_jax.fit, return_value=model))
    Image.fromarray(THREAT_SCAN).save("scan.png")
    Path("my_scans").symlink_to(voc)
    exec("".join(read_python_blocks("api.md")), {})
    stdout = capsys.readouterr().out
    assert stdout.startswith("ALARM")
    assert "missing.png UNREADABLE" in stdout
    assert Image.open("alarms.png").size


@pytest.mark.parametrize("name", sorted(set(thz_jax.__all__) - {"__version__", "InputError"}))
def test_every_export_has_docstring_example(name):
    assert "Example" in getattr(thz_jax, name).__doc__


def test_version_matches_pyproject():
    pyproject = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())
    assert thz_jax.__version__ == pyproject["project"]["version"]
