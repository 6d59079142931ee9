"""Sends a signal to a command's process group, as Ctrl-C, systemd and Slurm do."""

import os
import signal
import subprocess
import sys
import time

import pytest

from tests.support import make_tiny_flags
from tfds_thz.files.csv_io import read_csv

BLOCKED_COMMAND_SCRIPT = """
import hashlib, sys, threading, time
from thz_jax.cli.arguments import run_command
from thz_jax.devices.shutdown import PENDING_WRITES

def finish_write():
    time.sleep(4)
    print("saved", flush=True)
    PENDING_WRITES.clear()

def main():
    PENDING_WRITES.add("checkpoint")
    threading.Thread(target=finish_write).start()
    threading.Timer(0.2, print, ["blocked"], {"flush": True}).start()
    hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)  # blocks in native code, as an XLA compilation does

run_command(main)
"""


def start_process_group(*args):
    command = [sys.executable, *map(str, args)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True)


def stop_process_group(process, signal_number):
    """Signals the group, asserts that all its processes exit cleanly, and returns the remaining stdout."""
    os.killpg(process.pid, signal_number)
    try:
        stdout, stderr = process.communicate(timeout=120)
    finally:
        process.kill()
    assert process.returncode == 130 and "Traceback" not in stderr, stderr
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)
    return stdout


def has_logged_loss(run_path):
    return any(b"train/loss" in path.read_bytes() for path in run_path.glob("tensorboard/ev*"))


def test_command_blocked_in_native_code_exits_after_pending_writes(tmp_path):
    script_path = tmp_path / "blocked.py"
    script_path.write_text(BLOCKED_COMMAND_SCRIPT)
    process = start_process_group(script_path)
    assert process.stdout.readline() == "blocked\n"
    assert stop_process_group(process, signal.SIGTERM) == "saved\n"


def test_sigterm_saves_checkpoint_of_run_with_loader_threads(voc, tmp_path):
    flags = ["--config.data.workers=2", "--config.train.epochs=10000", "--config.train.validate_every=10000"]
    process = start_process_group("-m", "thz_jax.train", *make_tiny_flags(voc, tmp_path), *flags)
    while process.poll() is None and not has_logged_loss(tmp_path):
        time.sleep(0.2)
    stop_process_group(process, signal.SIGTERM)
    assert int(read_csv(tmp_path / "history.csv")[-1]["step"]) >= 50
    assert any(tmp_path.glob("checkpoints/latest/0*"))
