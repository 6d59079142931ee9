"""Measures the wall time and peak memory of the commands, each in a new process, on one scan and on whole datasets.

The dataset commands use a tiny network, so that the measurements show the overhead around it.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tfds_thz.classes import CLASSES
from thz_jax.report.page import Table

TINY_OVERRIDES = {
    "model.width": 4,
    "model.head_width": 8,
    "model.min_level": 3,
    "model.max_level": 3,
    "data.cache_mb": 32,
    "train.epochs": 1,
    "train.batch_size": 32,
    "hem.rounds": 1,
    "hem.loops": 1,
}


def build_single_scan_commands(scan_file: Path) -> dict[str, list[object]]:
    """Returns the arguments of `python -m`, by name."""
    return {
        "predict": ["thz_jax.predict", scan_file, "--out=default"],
        "predict --fast": ["thz_jax.predict", "--fast", scan_file, "--out=fast"],
        "export --fast, as ONNX": ["thz_jax.export", "--fast", "--out=model.onnx"],
    }


def build_dataset_commands() -> dict[str, list[object]]:
    """Returns the arguments of `python -m`, by name and in dependency order. The dataset is the directory `voc`."""
    data_overrides = {"data.source": "voc", "data.classes": ",".join(CLASSES), "data.input_size": "220,84"}
    config_flags = [f"--config.{name}={value}" for name, value in (TINY_OVERRIDES | data_overrides).items()]
    return {
        "inspect": ["tfds_thz", "inspect", "voc"],
        "convert, to COCO": ["tfds_thz", "convert", "voc", "--format=coco", "--out=coco"],
        "train": ["thz_jax.train", "--config=demo", "--workdir=run", *config_flags],
        "predict": ["thz_jax.predict", "--model=run", "voc/JPEGImages", "--out=predictions"],
        "evaluate": ["thz_jax.evaluate", "--model=run", "--source=voc", "--out=results"],
        "audit": ["thz_jax.audit", "--detections=results/detections.json", "--source=voc", "--out=audit"],
        "compare": ["thz_jax.compare", "a=run", "b=results/detections.json", "--source=voc", "--out=comparison"],
    }


def replicate_dataset(source: Path, copy_count: int, target: Path) -> None:
    """Creates a VOC dataset in `target` with `copy_count` symlinks to each scan and annotation file of `source`."""
    for split_file in source.glob("ImageSets/Main/*.txt"):
        (target / "ImageSets/Main").mkdir(parents=True, exist_ok=True)
        stems = [f"{stem}_{index}" for stem in split_file.read_text().split() for index in range(copy_count)]
        (target / split_file.relative_to(source)).write_text("\n".join(stems))
    for directory_name in ("JPEGImages", "Annotations"):
        (target / directory_name).mkdir(parents=True)
        for file in (source / directory_name).iterdir():
            for index in range(copy_count):
                (target / directory_name / f"{file.stem}_{index}{file.suffix}").symlink_to(file.resolve())


def measure_command(arguments: list[object], working_directory: str) -> str:
    """Runs `python -m` with its caches in `working_directory`. Returns its wall time and peak memory as text."""
    environment = os.environ | {
        "XDG_CACHE_HOME": f"{working_directory}/cache",
        "TFDS_DATA_DIR": f"{working_directory}/tfds",
    }
    command = [sys.executable, "-m", *map(str, arguments)]
    start_s = time.perf_counter()
    process = subprocess.Popen(command, cwd=working_directory, env=environment, stdout=subprocess.DEVNULL)
    _, wait_status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(wait_status)
    # The tiny model fails validation, so `predict` reports unsuitable scans and exits with code 1.
    allowed_exit_codes = (0, 1) if arguments[:2] == ["thz_jax.predict", "--model=run"] else (0,)
    if process.returncode not in allowed_exit_codes:
        raise subprocess.CalledProcessError(process.returncode, command)
    return f"{time.perf_counter() - start_s:.1f} s, {usage.ru_maxrss / 2**20:.1f} GiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, metavar="VOC_DIR", help="the public dataset, with its split lists")
    parser.add_argument("--copies", type=int, nargs="*", default=[1, 10], help="dataset sizes, as multiples of VOC_DIR")
    args = parser.parse_args()
    scan_file = min(args.source.resolve().glob("JPEGImages/*"))
    with tempfile.TemporaryDirectory() as directory:
        rows = [
            [name, measure_command(arguments, directory), measure_command(arguments, directory)]
            for name, arguments in build_single_scan_commands(scan_file).items()
        ]
    print(Table("one_scan", ["one scan", "cold cache", "warm cache"], rows).to_text(), flush=True)
    for copy_count in args.copies:
        with tempfile.TemporaryDirectory() as directory:
            replicate_dataset(args.source, copy_count, Path(directory, "voc"))
            rows = [
                [name, measure_command(arguments, directory)] for name, arguments in build_dataset_commands().items()
            ]
        print(Table("dataset", [f"the dataset × {copy_count}", "cold cache"], rows).to_text(), flush=True)


if __name__ == "__main__":
    main()
