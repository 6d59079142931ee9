"""Compares training on several devices and processes with training on a single device."""

import json
import shutil
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.support import make_environment, make_tiny_flags, run_python, train_tiny_model
from tfds_thz.files.csv_io import read_csv

# Adam amplifies rounding differences with every step, so the compared runs are short.
SHORT_RUN_OVERRIDES = {"train.max_steps": 4, "train.learning_rate": 0.001, "hem.rounds": 1, "model.min_score": 0.001}

WORKER_SCRIPT = """
import contextlib, io, json, os, signal, sys
import jax
from jax._src.distributed import global_state
from tfds_thz import InputError
from thz_jax import train
from thz_jax.training.monitor import TrainingMonitor

def initialize_with_swapped_task_ids(*args, initialize=jax.distributed.initialize):
    '''On a TPU pod, the coordinator's task ids can differ from JAX's process indices.'''
    initialize(*args)
    global_state.process_id = 1 - global_state.process_id

def start_steps_and_send_signal(*args, start_steps=TrainingMonitor.start_steps):
    start_steps(*args)
    if scenario == "signalled" and jax.process_index() == 1:
        os.kill(os.getpid(), signal.SIGTERM)

jax.distributed.initialize = initialize_with_swapped_task_ids
TrainingMonitor.start_steps = start_steps_and_send_signal
results = {}
for scenario, flags in json.loads(sys.argv[1]).items():
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        try:
            outcome = train.main(flags)
        except (InputError, KeyboardInterrupt) as error:
            outcome = repr(error)
    results[scenario] = {"outcome": outcome, "stderr": stderr.getvalue()}
with open(sys.argv[2], "w") as file:
    json.dump(results, file)
"""
"""Start-up and compilation are slow, so one pair of processes runs all scenarios."""


def make_flags(voc, workdir, overrides=SHORT_RUN_OVERRIDES):
    return [*make_tiny_flags(voc, workdir), *(f"--config.{field}={value}" for field, value in overrides.items())]


@pytest.fixture(scope="module")
def job(voc, tmp_path_factory):
    """A finished two-process job. `results[process_index][scenario]` has the outcome and stderr of `train.main`."""
    directory = tmp_path_factory.mktemp("job")
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    processes = []
    # The directories "a" and "b" stand for the local disks of two hosts.
    for index, (local_disk, other_disk) in enumerate(("ab", "ba")):
        cluster_flags = [f"--coordinator={address}", "--processes=2", f"--process-id={1 - index}"]
        scenarios = {
            "different seeds": [*make_flags(voc, directory / "seeds", {"seed": index}), *cluster_flags],
            "signalled": make_flags(voc, directory / local_disk),
            "hosts swapped": make_flags(voc, directory / other_disk),
            "resumed": make_flags(voc, directory / local_disk),
        }
        command = [sys.executable, "-c", WORKER_SCRIPT, json.dumps(scenarios), directory / f"{index}.json"]
        processes.append(subprocess.Popen(command, env=make_environment(device_count=1)))
    try:
        assert [process.wait(timeout=600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    results = [json.loads((directory / f"{index}.json").read_text()) for index in range(2)]
    return SimpleNamespace(directory=directory, results=results)


@pytest.fixture(scope="module")
def single_device_run(voc, tmp_path_factory):
    return train_tiny_model(voc, tmp_path_factory.mktemp("single_device"), **SHORT_RUN_OVERRIDES)


def read_column(csv_path, column):
    return [float(row[column] or 0) for row in read_csv(csv_path)]


def read_hard_scan_ids(run_path):
    return {row["scan"] for row in read_csv(run_path / "hem/round_01.csv") if row["hard"] == "1"}


def read_class_aps(run_path):
    return json.loads((run_path / "eval/val/metrics.json").read_text())["voc"]["ap"]


def read_top_scores(run_path):
    detections = json.loads((run_path / "eval/val/detections.json").read_text())
    return {detection["image_id"]: detection["score"] for detection in reversed(detections)}


def assert_runs_match(run_path, expected_path):
    for column, file_name in (("loss", "history.csv"), ("loss", "hem/round_01.csv"), ("val_map", "history.csv")):
        expected_values = read_column(expected_path / file_name, column)
        assert read_column(run_path / file_name, column) == pytest.approx(expected_values, rel=1e-3, abs=1e-4)
    assert read_hard_scan_ids(run_path) == read_hard_scan_ids(expected_path)
    assert read_class_aps(run_path) == pytest.approx(read_class_aps(expected_path), abs=1e-3)
    expected_scores = read_top_scores(expected_path)
    assert len(expected_scores) == 12
    assert read_top_scores(run_path) == pytest.approx(expected_scores, rel=1e-2)


def test_four_device_run_matches_single_device_and_resumes_on_one(single_device_run, voc, tmp_path):
    result = run_python("-m", "thz_jax.train", *make_flags(voc, tmp_path), "--config.data.workers=1", device_count=4)
    assert result.returncode == 0 and "4 × cpu" in result.stderr, result.stderr
    assert_runs_match(tmp_path, single_device_run)
    shutil.rmtree(max(tmp_path.glob("checkpoints/latest/*")))
    shutil.rmtree(tmp_path / "eval")
    assert_runs_match(train_tiny_model(voc, tmp_path, **SHORT_RUN_OVERRIDES), single_device_run)


def test_two_process_run_matches_single_device_and_only_primary_writes(single_device_run, job):
    primary, secondary = (result["resumed"] for result in job.results)
    assert primary["outcome"] is None and secondary["outcome"] is None
    assert "2 × cpu" in primary["stderr"]
    assert "val mAP" not in secondary["stderr"]
    assert not (job.directory / "b").exists()
    assert_runs_match(job.directory / "a", single_device_run)


def test_signal_to_secondary_process_saves_checkpoint(job):
    assert [result["signalled"]["outcome"] for result in job.results] == ["KeyboardInterrupt()"] * 2
    assert f"Resuming {job.directory / 'a'} at step 1." in job.results[0]["resumed"]["stderr"]


def test_job_fails_if_checkpoint_is_on_secondary_host(job):
    assert all("which has no checkpoint of it" in result["hosts swapped"]["outcome"] for result in job.results)


def test_all_processes_fail_if_configs_differ(job):
    assert all("differ in their config" in result["different seeds"]["outcome"] for result in job.results)
