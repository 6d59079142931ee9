"""Times prediction on 1, 300 and 3,000 scans through each interface, relative to the time of the networks alone.

Compilation is cached or excluded; commands.py measures it. Requires an idle machine.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import thz_jax
from thz_jax.inference.model import Model

_NETWORK_REPEATS = 100


def measure_seconds(function: Callable[[], object]) -> float:
    start_s = time.perf_counter()
    function()
    return time.perf_counter() - start_s


def measure_network_seconds(model: Model, scan_file: Path, repeat_count: int) -> float:
    """Returns the time per scan of the detector and the damage network, on an input that is already preprocessed."""
    network_input = model.preprocessor.load_and_preprocess(scan_file).network_input
    assert network_input, f"{scan_file} is unreadable"
    outputs = model._detections_program(
        model._device_variables, itertools.repeat(network_input.device_input, repeat_count)
    )
    return measure_seconds(partial(list, outputs)) / repeat_count


def run_predict(scan_directory: Path, *flags: str) -> None:
    """Runs `thz predict`. Its exit code is 1 if a scan is unsuitable."""
    command = [sys.executable, "-m", "thz_jax.predict", str(scan_directory), f"--out={scan_directory}_results", *flags]
    process = subprocess.run(command, capture_output=True, text=True)
    if not Path(f"{scan_directory}_results/verdicts.csv").exists():
        sys.exit(process.stderr)


def map_scans(function: Callable[[Path], object], scan_directory: Path) -> None:
    for scan_file in scan_directory.iterdir():
        function(scan_file)


def link_scans(scan_files: list[Path], directory: Path) -> Path:
    directory.mkdir()
    for scan_file in scan_files:
        (directory / scan_file.name).symlink_to(scan_file)
    return directory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="a directory of scans, such as the public dataset's JPEGImages")
    parser.add_argument("--counts", type=int, nargs="+", default=[1, 300, 3000])
    parser.add_argument("--interfaces", nargs="+", metavar="NAME", help="default: all")
    parser.add_argument("--fast", action="store_true")
    args = parser.parse_args()
    scan_files = sorted(args.directory.resolve().iterdir(), reverse=True)
    model = thz_jax.load(fast=args.fast)
    model.warm_up()
    flags = ["--fast"] if args.fast else []
    interfaces: dict[str, Callable[[Path], object]] = {
        "predict": lambda directory: run_predict(directory, *flags),
        "select": lambda directory: run_predict(directory, *flags, "--labels=coco", "--select=40"),
        "detect": model.detect,
        "extract_features": partial(map_scans, model.extract_features),
        "compute_heatmap": partial(map_scans, model.compute_heatmap),
    }
    print("| interface | scans | seconds | ÷ the networks' time |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name in args.interfaces or interfaces:
            interfaces[name](link_scans(scan_files[:1], Path(temporary_directory, name)))  # compiles
            for count in args.counts:
                directory = link_scans(scan_files[:count], Path(temporary_directory, f"{name}_{count}"))
                measure_networks = partial(measure_network_seconds, model, scan_files[0], min(count, _NETWORK_REPEATS))
                # The networks are timed before and after, because the speed of a virtual machine drifts.
                before_s = measure_networks()
                total_s = measure_seconds(partial(interfaces[name], directory))
                scan_count = len(scan_files[:count])
                ratio = total_s / (scan_count * (before_s + measure_networks()) / 2)
                print(f"| {name} | {scan_count} | {total_s:.2f} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
