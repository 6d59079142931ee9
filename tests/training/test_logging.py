"""Tests the output of `fit` in a new interpreter, where no command has configured logging."""

import json
import shutil

from tests.support import TINY_OVERRIDES, make_tiny_settings, run_python
from tests.training.fakes import make_fake_trainer
from tfds_thz.files.csv_io import read_csv
from thz_jax.experiments.run import run_experiment

FIT_SCRIPT = """
import json, logging, sys
import thz_jax

overrides, verbose_workdir, quiet_workdir = sys.argv[1:]
thz_jax.fit("demo", verbose_workdir, json.loads(overrides))
print("SEPARATOR")
print("SEPARATOR", file=sys.stderr)
logging.getLogger("thz_jax").setLevel(logging.WARNING)
thz_jax.fit("demo", quiet_workdir, json.loads(overrides))
"""


def copy_unfinished_run(run, path):
    """Copies `run` as it was before its last validation, so that resuming it validates, saves and evaluates."""
    shutil.copytree(run, path)
    shutil.rmtree(max(path.glob("checkpoints/latest/*")))
    shutil.rmtree(path / "eval")
    return path


def test_fit_logs_progress_by_default_and_is_silent_at_warning_level(run, voc, tmp_path):
    overrides = json.dumps({**TINY_OVERRIDES, "data.source": str(voc)})
    verbose_workdir = copy_unfinished_run(run, tmp_path / "verbose")
    quiet_workdir = copy_unfinished_run(run, tmp_path / "quiet")
    result = run_python("-c", FIT_SCRIPT, overrides, verbose_workdir, quiet_workdir)
    assert result.returncode == 0, result.stderr
    verbose_stdout, quiet_stdout = result.stdout.split("SEPARATOR\n")
    verbose_stderr, quiet_stderr = result.stderr.split("SEPARATOR\n")

    assert "report.html" in verbose_stdout
    assert f"Resuming {verbose_workdir} at step 92." in verbose_stderr.splitlines()
    assert "92/92" in verbose_stderr, "the progress bar is missing"
    assert "absl" not in verbose_stderr
    assert (quiet_stdout, quiet_stderr) == ("", "")
    assert (quiet_workdir / "eval/val/report.html").exists()


def test_log_report_false_writes_results_without_logging_them(run, voc, tmp_path, capsys):
    workdir = copy_unfinished_run(run, tmp_path / "run")
    capsys.readouterr()
    run_experiment(make_tiny_settings(voc), workdir, log_report=False)
    output = capsys.readouterr()
    assert output.out == ""
    assert "val mAP" in output.err
    assert (workdir / "eval/val/report.html").exists()


def test_callbacks_receive_each_history_row_as_it_happens(voc, tmp_path):
    trainer = make_fake_trainer(voc, tmp_path, is_accurate=lambda step: True, train__max_steps=4)
    rows, steps = [], []
    trainer.run([rows.append, lambda row: steps.append(trainer.loop_state.step)])
    history = read_csv(tmp_path / "history.csv")
    assert rows == [{column: float(value) for column, value in row.items() if value} for row in history]
    assert steps == [row["step"] for row in rows] == list(range(1, 13))
    assert [row["step"] for row in rows if "val_map" in row] == [4, 8, 12]
