import gzip
import json
import logging
import os
import shutil
import signal
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from tests.support import make_tiny_settings, train_tiny_model, write_files
from tests.training.fakes import get_update_count, make_fake_trainer
from tfds_thz import InputError
from tfds_thz.files.csv_io import read_csv
from tfds_thz.synthetic import build_annotation_xml
from thz_jax.config import load_config, resolve_settings
from thz_jax.data.dataset import open_dataset
from thz_jax.devices.shutdown import claim_stop_signals
from thz_jax.inference.model_file import read_model
from thz_jax.training.monitor import TrainingMonitor, format_long_run_warning
from thz_jax.training.run_directory import RunDirectory
from thz_jax.training.trainer import Trainer


def test_run_directory_has_history_rankings_metrics_and_events(run):
    history = read_csv(run / "history.csv")
    validations = [(row["step"], row["round"]) for row in history if row["val_map"]]
    assert validations == [("36", "0"), ("72", "0"), ("82", "1"), ("92", "2")]
    assert float(history[-1]["loss"]) < float(history[0]["loss"]) / 2
    assert float(history[0]["loss"]) == pytest.approx(float(history[0]["loss_class"]) + float(history[0]["loss_box"]))
    for round_number in (1, 2):
        ranking = read_csv(run / "hem" / f"round_0{round_number}.csv")
        assert [row["hard"] for row in ranking] == ["1"] * 4 + ["0"] * 32
        assert (np.diff([float(row["loss"]) for row in ranking]) <= 0).all()
    best_mined_map = max(float(row["val_map"] or 0) for row in history if row["round"] != "0")
    assert json.loads((run / "eval/val/metrics.json").read_text())["voc"]["map"] == pytest.approx(best_mined_map)
    assert json.loads((run / "run.json").read_text())["format_version"] == 6
    events = next(run.glob("tensorboard/events.out.tfevents.*")).read_bytes()
    assert b"val/map" in events and b"train/loss_box" in events


@pytest.fixture(scope="module")
def resumed_run(voc, tmp_path_factory):
    """The config of `run`, but profiled, interrupted by SIGTERM in the first mining round, moved, and resumed."""
    directory = tmp_path_factory.mktemp("interrupted")
    observed = SimpleNamespace(path=directory / "moved", step_count=0, compilation_steps=set())
    record_step = TrainingMonitor.record_step

    def record_step_and_interrupt(self, loss):
        record_step(self, loss)
        observed.step_count += 1
        if observed.step_count == 75:
            os.kill(os.getpid(), signal.SIGTERM)

    def record_compilation(log_record):
        if "XLA compilation" in log_record.getMessage():
            observed.compilation_steps.add(observed.step_count)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TrainingMonitor, "record_step", record_step_and_interrupt)
        patch.setattr(logging.getLogger("jax._src.dispatch"), "filters", [record_compilation])
        with claim_stop_signals(), jax.log_compiles(), pytest.raises(KeyboardInterrupt):
            train_tiny_model(voc, directory / "original", train__profile_steps=2)
        moved_dataset = shutil.copytree(voc, directory / "scans")
        (directory / "original").rename(observed.path)
        train_tiny_model(moved_dataset, observed.path)
    return observed


def test_interrupted_and_moved_run_is_bitwise_identical(run, resumed_run):
    assert resumed_run.step_count == 92, "a step was lost or repeated"
    for name in ("history.csv", "hem/round_02.csv", "model.safetensors", "eval/val/detections.json"):
        assert (resumed_run.path / name).read_bytes() == (run / name).read_bytes()


def test_no_recompilation_after_first_validation(resumed_run):
    """The first validation is at step 36. The second validation, the ranking pass and a mining round follow it."""
    assert resumed_run.compilation_steps == {0, 36}


def test_profile_steps_writes_trace(resumed_run):
    (trace,) = resumed_run.path.glob("tensorboard/plugins/profile/*/perfetto_trace.json.gz")
    assert b"PjitFunction" in gzip.decompress(trace.read_bytes())


def test_resuming_with_different_config_lists_changed_fields(run, voc):
    with pytest.raises(InputError, match=r"seed: was 0, is 1\n  hem.ratio: was 0.1, is 0.2$"):
        train_tiny_model(voc, run, seed=1, hem__ratio=0.2)


def test_resuming_with_different_data_is_rejected(run, voc, tmp_path):
    modified_dataset = shutil.copytree(voc, tmp_path / "voc")
    min(modified_dataset.glob("Annotations/*")).write_bytes(build_annotation_xml([("GA", (1, 1, 9, 9))]))
    with pytest.raises(InputError, match="trained on different data"):
        train_tiny_model(modified_dataset, run)


def test_locked_run_directory_is_rejected(run, voc):
    settings = make_tiny_settings(voc)
    with (
        RunDirectory(run).open_locked(settings, open_dataset(settings.data)),
        pytest.raises(InputError, match="another process"),
    ):
        train_tiny_model(voc, run)


def test_directory_with_unrelated_files_is_rejected(voc, tmp_path):
    with pytest.raises(InputError, match="holds other files"):
        train_tiny_model(voc, write_files(tmp_path, {"config.json": "unrelated"}))
    assert (tmp_path / "config.json").read_text() == "unrelated"


def test_long_run_warns_and_nan_loss_keeps_last_checkpoint(voc, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("thz_jax.training.monitor._FLOPS_PER_CORE", 1)
    trainer = make_fake_trainer(voc, tmp_path, get_loss=lambda step: 1.0 if step < 40 else np.nan)
    with pytest.raises(InputError, match="not finite at step 43"):
        trainer.run()
    state, record = trainer.run_directory.latest.restore(trainer.state)
    assert record["step"] == get_update_count(state.variables) == 36
    stderr_before_first_step = capsys.readouterr().err.partition("stage one")[0]
    assert "hours on this machine" in stderr_before_first_step
    assert "configs/compact.py" in stderr_before_first_step


@pytest.mark.parametrize(
    ("config_name", "backend", "is_expected"),
    [
        ("hem", "cpu", True),
        ("hem_keras", "cpu", True),
        ("retinanet", "cpu", True),
        ("hem", "gpu", False),
        ("hem_reduced", "cpu", False),
        ("yolov4", "cpu", False),
        ("compact_resnet", "cpu", False),
    ],
)
def test_long_run_warning_names_hem_reduced_for_papers_retinanet_on_cpu(config_name, backend, is_expected, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    warning = format_long_run_warning(500, resolve_settings(load_config(config_name)).model)
    assert ("--config=hem_reduced" in warning) == is_expected


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_during_training_calls_the_callers_handler(voc, tmp_path, signal_number):
    def raise_signal_at_step_5(step):
        if step == 5:
            signal.raise_signal(signal_number)
        return 1.0

    trainer = make_fake_trainer(voc, tmp_path, get_loss=raise_signal_at_step_5)
    received_numbers = []
    previous_handler = signal.signal(signal_number, lambda number, _: received_numbers.append(number))
    try:
        trainer.run_until("validate")
    finally:
        signal.signal(signal_number, previous_handler)
    assert received_numbers == [signal_number]
    assert trainer.loop_state.step == 36


@pytest.mark.parametrize(("keep", "expected_step"), [("best", 36), ("last", 72)])
def test_keep_selects_checkpoint_for_model_file(voc, tmp_path, keep, expected_step):
    trainer = make_fake_trainer(voc, tmp_path, is_accurate=lambda step: step == 36, train__keep=keep, hem__mode="off")
    for card, variables in (trainer.run(), read_model(trainer.run_directory.model_file)):
        assert card.step == get_update_count(variables) == expected_step


def test_early_stopping_ends_stage_one_and_rising_loss_ends_mining(voc, tmp_path):
    overrides = {"train__patience": 2, "train__validate_every": 1, "hem__patience": 1, "hem__mode": "exchange"}
    trainer = make_fake_trainer(voc, tmp_path, is_accurate=lambda step: True, **overrides)
    trainer.run()
    assert (trainer.loop_state.step, trainer.loop_state.round) == (3 * 9 + 9, 1)
    assert trainer.loop_state.scan_indices == [*range(4, 32), 32, 32, 33, 33, 34, 34, 35, 35]


def test_out_of_memory_error_suggests_gradient_accumulation(voc, tmp_path, monkeypatch):
    def raise_out_of_memory(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 99 bytes.")

    monkeypatch.setattr(Trainer, "__init__", raise_out_of_memory)
    with pytest.raises(InputError, match=r"ran out of memory.*train\.accumulate"):
        train_tiny_model(voc, tmp_path)


def test_failed_async_write_stops_run(voc, tmp_path):
    def raise_disk_full(*_):
        raise InputError("the disk is full")

    trainer = make_fake_trainer(voc, tmp_path)
    trainer.run_directory.latest.save = raise_disk_full
    with pytest.raises(InputError, match="the disk is full"):
        trainer.run()
    assert trainer.loop_state.step == 36


def test_control_mode_takes_equal_steps_on_unmined_training_set(voc, tmp_path):
    trainer = make_fake_trainer(voc, tmp_path, hem__mode="control")
    trainer.start_mining_round(trainer.evaluate_train_split())
    assert trainer.schedule.total_steps == 92
    assert trainer.loop_state.scan_indices == list(range(36))


def test_sampled_ranking_matches_full_ranking(run, voc, tmp_path):
    settings = make_tiny_settings(voc, hem__sample=0.25, train__init_from=run)
    trainer = Trainer(settings, open_dataset(settings.data), RunDirectory(tmp_path))
    trainer.start_mining_round(trainer.evaluate_train_split())
    sampled_rows = read_csv(tmp_path / "hem/round_01.csv")
    all_outputs = trainer.eval_loop(trainer.state.inference_variables, trainer.train_scans, "ranking")
    loss_by_id = {
        record.id: sum(output.loss_terms.values())
        for record, output in zip(trainer.train_scans.records, all_outputs, strict=True)
    }
    expected_losses = [loss_by_id[row["scan"]] for row in sampled_rows]
    assert [float(row["loss"]) for row in sampled_rows] == pytest.approx(expected_losses)
    assert expected_losses == sorted(expected_losses, reverse=True)
    assert [row["hard"] for row in sampled_rows] == ["1"] * 4 + ["0"] * 5
