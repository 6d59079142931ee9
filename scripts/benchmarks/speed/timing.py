"""Measures the steady-state latency of a benchmark case, in a separate process and with no other case running.

Interleaved cases would each pay for page faults on newly allocated memory, which are expensive in a virtual machine.
"""

import importlib
import multiprocessing
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

from speed import BenchmarkCase, Workload

BACKEND_MODULES = {"ours": "speed.thz", "pytorch": "speed.pytorch", "onnx_runtime": "speed.onnx_runtime"}
"""The keys are the backend names in the result files."""
_WARMUP_S = 1.0


class Timing(NamedTuple):
    """The measurements of one case. Latencies are per scan."""

    median_ms: float
    min_ms: float
    max_ms: float
    compile_s: float
    peak_gib: float
    device: str

    def __str__(self) -> str:
        return f"{self.median_ms:.2f} ({self.min_ms:.2f}–{self.max_ms:.2f})"


def run_in_subprocess[T](function: Callable[..., T], *arguments: Any, environment: dict[str, str] | None = None) -> T:
    """Returns `function(*arguments)`, computed in a new process with `environment` added to its variables."""
    with (
        mock.patch.dict(os.environ, environment or {}),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        return pool.submit(function, *arguments).result()


def import_backend(name: str) -> ModuleType:
    return importlib.import_module(BACKEND_MODULES[name])


def measure_case(case: BenchmarkCase, repeats: int, *arguments: Any) -> Timing:
    """Times `repeats` iterations in this process, after a warm-up. `arguments` are passed to `prepare_workload`."""
    backend = import_backend(case.backend)
    workload = backend.prepare_workload(case, *arguments)
    first_call_s = _time_call(workload)
    warmup_s = 0.0
    while warmup_s < _WARMUP_S:
        warmup_s += _time_call(workload)
    durations_s = [_time_call(workload) for _ in range(repeats)]
    median_s = statistics.median(durations_s)
    device = backend.get_device_info()
    return Timing(
        median_ms=1000 * median_s / case.batch_size,
        min_ms=1000 * min(durations_s) / case.batch_size,
        max_ms=1000 * max(durations_s) / case.batch_size,
        compile_s=max(0, first_call_s - median_s),
        peak_gib=(device.peak_memory_bytes or _get_peak_rss_bytes()) / 2**30,
        device=device.name,
    )


def _time_call(workload: Workload) -> float:
    start_s = time.perf_counter()
    workload()
    return time.perf_counter() - start_s


def _get_peak_rss_bytes() -> int:
    max_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return max_rss if sys.platform == "darwin" else max_rss * 1024  # macOS reports bytes, Linux KiB
