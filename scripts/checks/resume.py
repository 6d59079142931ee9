"""Kills the demo run with SIGKILL at random times, and checks that its results equal those of an uninterrupted run.

Each run starts without a prepared dataset, so kills hit data preparation, training, mining, saving and evaluation.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COMPARED_FILES = (
    "model.safetensors",
    "history.csv",
    "hem/round_02.csv",
    "eval/val/detections.json",
    "eval/test/detections.json",
)


def run_training(directory: Path, timeout_s: float | None = None) -> bool:
    """Trains or resumes the demo in `directory`. Returns True if it finishes, and False if it is killed on timeout."""
    command = [
        sys.executable,
        "-m",
        "thz_jax.train",
        "--config=demo",
        f"--workdir={directory / 'run'}",
        "--config.train.checkpoint_minutes=0.03",
    ]
    environment = {**os.environ, "TFDS_DATA_DIR": str(directory / "tfds"), "JAX_PLATFORMS": "cpu"}
    try:
        process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout_s)
    except subprocess.TimeoutExpired:
        return False
    if process.returncode:
        sys.exit(f"training failed with exit code {process.returncode}:\n{process.stderr}")
    return True


def run_with_kills(directory: Path, max_kills: int, run_duration_s: float, rng: random.Random) -> list[float]:
    """Trains to completion with up to `max_kills` kills. Returns the seconds from each killed start to its kill."""
    kill_times_s: list[float] = []
    while len(kill_times_s) < max_kills:
        timeout_s = run_duration_s * rng.uniform(0.03, 0.4)
        if run_training(directory, timeout_s):
            return kill_times_s
        kill_times_s.append(timeout_s)
    run_training(directory)
    return kill_times_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = random.Random(args.seed)
    with tempfile.TemporaryDirectory() as temporary_directory:
        reference_directory = Path(temporary_directory, "reference")
        start_s = time.monotonic()
        run_training(reference_directory)
        run_duration_s = time.monotonic() - start_s

        remaining_kills = args.kills
        while remaining_kills > 0:
            directory = Path(tempfile.mkdtemp(dir=temporary_directory))
            kill_times_s = run_with_kills(directory, remaining_kills, run_duration_s, rng)
            remaining_kills -= len(kill_times_s)
            kill_times_text = ", ".join(f"{seconds:.1f}" for seconds in kill_times_s)
            for name in COMPARED_FILES:
                if (directory / "run" / name).read_bytes() != (reference_directory / "run" / name).read_bytes():
                    sys.exit(f"{name} differs after kills at {kill_times_text} s")
            print(f"identical results after kills at {kill_times_text} s from each start", flush=True)


if __name__ == "__main__":
    main()
