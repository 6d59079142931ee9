"""Compares the latency of several models on the same scan, alternating between them so that drift affects all alike."""

import argparse
import statistics
import time
from pathlib import Path

import thz_jax


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", type=Path)
    parser.add_argument("models", nargs="+", metavar="MODEL", help="ratios are relative to the first")
    parser.add_argument("--fast", action="store_true")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--repeats", type=int, default=41)
    args = parser.parse_args()
    models = {name: thz_jax.load(name, fast=args.fast, precision=args.precision) for name in args.models}
    wall_times_s: dict[str, list[float]] = {name: [] for name in models}
    cpu_times_s: dict[str, list[float]] = {name: [] for name in models}
    for model in models.values():
        model.detect(args.scan)  # compiles
    for _ in range(args.repeats):
        for name, model in models.items():
            wall_start_s = time.perf_counter()
            cpu_start_s = time.process_time()
            model.detect(args.scan)
            wall_times_s[name].append(time.perf_counter() - wall_start_s)
            cpu_times_s[name].append(time.process_time() - cpu_start_s)
    baseline_s = statistics.median(wall_times_s[args.models[0]])
    for name in models:
        median_s = statistics.median(wall_times_s[name])
        cpu_s = statistics.median(cpu_times_s[name])
        print(f"{name}: {1000 * median_s:.1f} ms, ratio {median_s / baseline_s:.2f}, CPU time {1000 * cpu_s:.1f} ms")


if __name__ == "__main__":
    main()
