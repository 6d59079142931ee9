"""Tests the scripts for a GPU or TPU on whichever device is available."""

import importlib.util
import re
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from tests.support import TINY_OVERRIDES, run_python

SCRIPTS_DIRECTORY = Path(__file__).parents[2] / "scripts"
AGAINST_CPU_SCRIPT = SCRIPTS_DIRECTORY / "checks/against_cpu.py"
# These make the config `hem` equal to the miniature that other tests compile, so the compilation cache is hit.
DEMO_OVERRIDES = {
    "data.classes": "GA,KK,SS,CP",
    "model.pretrained": "",
    "model.norm": "batch",
    "model.depth": 10,
    "model.head_depth": 1,
    "model.anchor_octaves": 2,
    "train.validate_every": 4,
    "train.schedule": "cosine",
}


def test_accelerator_script_trains_compares_and_resumes(voc, tmp_path):
    overrides = TINY_OVERRIDES | DEMO_OVERRIDES | {"hem.rounds": 2, "eval.splits": "test"}
    skipped_steps = ["benchmark", "against_cpu", "hem_single_class", "other_detectors"]
    args = [
        SCRIPTS_DIRECTORY / "accelerator.py",
        f"--source={voc}",
        f"--out={tmp_path}",
        *(f"--config.{field}={value}" for field, value in overrides.items()),
        "--skip",
        *skipped_steps,
    ]
    process = run_python(*args)
    assert process.returncode == 0, process.stderr
    results = (tmp_path / "results.md").read_text()
    assert results.count("not measured") == len(skipped_steps)
    assert "scans/s" in results
    assert "| hem_control " in results
    assert results.count("Report: ") == 1, "the sweep prints its own tables, and not each run's report"

    assert run_python(*args).stderr == ""
    assert (tmp_path / "results.md").read_text() == results


def test_against_cpu_measures_only_distinct_computations():
    process = run_python(AGAINST_CPU_SCRIPT, "--only", "compact")
    assert process.returncode == 0, process.stdout + process.stderr
    float32_error, bfloat16_error = re.search(r"\| compact +\| (.+?) +\| (.+?) +\|", process.stdout).groups()
    assert 0 < float(bfloat16_error) <= 0.1
    if jax.default_backend() == "cpu":
        assert float32_error == "not measured"
    else:
        assert float(float32_error) <= 1e-3


@pytest.mark.parametrize(
    ("float32_error", "bfloat16_error", "expected_exit_code"),
    [(5e-4, 0.05, 0), (2e-3, 0.05, 1), (-2e-3, 0.05, 1), (5e-4, 0.2, 1), (np.nan, 0.05, 1)],
)
def test_against_cpu_fails_if_accelerator_exceeds_tolerance(
    monkeypatch, capsys, float32_error, bfloat16_error, expected_exit_code
):
    spec = importlib.util.spec_from_file_location("against_cpu", AGAINST_CPU_SCRIPT)
    script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    fake_gpu = SimpleNamespace(platform="gpu", device_kind="Fake GPU")

    def compute_fake_outputs(detector, variables, batch, device):
        outputs = np.full((2, 2), 3.0)
        if device is fake_gpu:
            outputs[1, 0] *= 1 + (float32_error if np.dtype(detector.dtype) == np.float32 else bfloat16_error)
        return outputs

    monkeypatch.setattr(script, "get_tested_device", lambda: fake_gpu)
    monkeypatch.setattr(script, "init_random_variables", lambda detector: None)
    monkeypatch.setattr(script, "compute_outputs", compute_fake_outputs)
    assert script.main(["--only", "compact"]) == expected_exit_code
    assert re.search(rf"\| compact +\| {abs(float32_error):.0e} +\| {bfloat16_error:.0e} +\|", capsys.readouterr().out)
