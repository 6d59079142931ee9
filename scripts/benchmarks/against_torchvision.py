"""Compares the speed of RetinaNet (ResNet-50, P2–P7) with torchvision.

Requires the torch extra and an idle machine.
"""

import argparse
import os
import platform
import sys
from pathlib import Path

from speed import BenchmarkCase
from speed.timing import Timing, import_backend, measure_case, run_in_subprocess
from tfds_thz.files.atomic import write_json
from thz_jax.cli.allocator import get_allocator_environment
from thz_jax.report.page import Table

_TASKS = ("inference", "mining", "train")
_BACKENDS = ("ours", "pytorch")


def get_device_name(backend: str) -> str:
    return str(import_backend(backend).get_device_info().name)


def plan_cases(is_cpu: bool, args: argparse.Namespace) -> list[BenchmarkCase]:
    """Returns the cases to time. A CPU also gets float32 cases, and an accelerator torch.compile cases."""
    precisions = args.precisions or (["bfloat16", "float32"] if is_cpu else ["bfloat16"])
    train_batch_size = args.train_batch or (2 if is_cpu else 8)
    inference_batch_size = args.batch or (1 if is_cpu else 16)
    cases = []
    for task in args.only:
        variants = [(backend, precision) for precision in precisions for backend in _BACKENDS]
        if task != "mining":
            if not is_cpu:
                variants.append(("pytorch", "compiled"))
            if args.plain:
                variants += [("ours", "no windows"), ("ours", "plain")]
            if args.plain and task == "inference":
                variants.append(("ours", "crowded"))
        batch_size = train_batch_size if task == "train" else inference_batch_size
        cases += [BenchmarkCase(backend, task, mode, batch_size) for backend, mode in variants]
    return cases


def compute_speedups(timings: dict[BenchmarkCase, Timing]) -> dict[str, float]:
    """Returns torchvision's median latency divided by thz-jax's, for each pair of cases with the same task."""
    speedups = {}
    for thz_case, thz_timing in timings.items():
        for torch_case, torch_timing in timings.items():
            if (thz_case.backend, torch_case.backend) == _BACKENDS and thz_case.task == torch_case.task:
                name = f"{thz_case.task}, {thz_case.mode} ÷ torchvision {torch_case.mode}"
                speedups[name] = torch_timing.median_ms / thz_timing.median_ms
    return speedups


def serialize_result(case: BenchmarkCase, timing: Timing) -> dict[str, object]:
    """Returns one element of `cases` in the JSON result file."""
    return {
        "side": case.backend,
        "work": case.task,
        "mode": case.mode,
        "batch": case.batch_size,
        "median_ms": timing.median_ms,
        "least_ms": timing.min_ms,
        "most_ms": timing.max_ms,
        "compile_s": timing.compile_s,
        "peak_gib": timing.peak_gib,
        "device": timing.device,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark.json"))
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--batch", type=int, help="batch size of inference and mining (default: 1 on a CPU, else 16)")
    parser.add_argument("--train-batch", type=int, help="batch size of training (default: 2 on a CPU, else 8)")
    parser.add_argument("--plain", action="store_true", help="also time thz-jax with some or all fast paths disabled")
    parser.add_argument("--precisions", nargs="+", choices=("bfloat16", "float32"), help="default: both on a CPU")
    parser.add_argument("--only", nargs="+", choices=_TASKS, default=_TASKS)
    args = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    device_names = [run_in_subprocess(get_device_name, backend) for backend in _BACKENDS]
    if len({name.startswith("cpu") for name in device_names}) > 1:
        sys.exit(f"error: only one framework has the accelerator: {device_names}")

    allocator_environment = get_allocator_environment()  # both frameworks get the allocator settings of the commands
    timings = {
        case: run_in_subprocess(measure_case, case, args.repeats, environment=allocator_environment)
        for case in plan_cases(device_names[0].startswith("cpu"), args)
    }
    speedups = compute_speedups(timings)
    machine = {"devices": device_names, "cores": os.cpu_count(), "platform": platform.platform()}
    results = [serialize_result(case, timing) for case, timing in timings.items()]
    write_json(args.out, {**machine, "cases": results, "ratios": speedups})
    header = ["task", "backend", "mode", "ms/scan", "compile s", "peak GiB"]
    rows = [
        [case.task, case.backend, case.mode, str(timing), f"{timing.compile_s:.0f}", f"{timing.peak_gib:.1f}"]
        for case, timing in timings.items()
    ]
    print(machine, Table("speed", header, rows).to_text(), sep="\n")
    print(*(f"{name}: {speedup:.2f}" for name, speedup in speedups.items()), sep="\n")


if __name__ == "__main__":
    main()
