"""Measures the throughput of image loading and input validation by core count, with a network of negligible cost.

Because of the GIL, the main process's CPU time per scan limits the throughput on any number of cores.
Requires Linux and an idle machine.
"""

import argparse
import contextlib
import itertools
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp

from speed.timing import run_in_subprocess
from thz_jax.data.prefetch import prefetch_map
from thz_jax.detectors.interface import Detector, DetectorSettings, make_dummy_batch, select_top_k_detections
from thz_jax.inference.model import Model
from thz_jax.inference.model_file import read_model, resolve_model_path
from thz_jax.inference.result import ScanResult
from thz_jax.nets.layers import Conv
from thz_jax.report.page import Table
from thz_jax.structures.batch import Images, ScoredBoxes

_WARMUP_S = 8.0  # long enough for the worker processes to start
_MAX_FILES = 500


class Throughput(NamedTuple):
    scans_per_s: float
    main_process_cpu_ms_per_scan: float


class MinimalDetector(Detector):
    """One convolution on every 64th pixel."""

    @nn.compact
    def candidates(self, images: Images, fast: bool) -> ScoredBoxes:
        pixels = self.normalize_pixels(images.pixels[:, ::64, ::64])
        logits = Conv(self.num_classes)(pixels).reshape(len(pixels), -1, 1)
        boxes_xyxy = jnp.broadcast_to(jnp.arange(4.0), (*logits.shape[:2], 4))
        return select_top_k_detections(boxes_xyxy, nn.sigmoid(logits), 4)


class MinimalDetectorSettings(DetectorSettings):
    kind: Literal["minimal"] = "minimal"

    def build(self, num_classes: int, dtype: Any = jnp.float32) -> Detector:
        return MinimalDetector(self, num_classes, dtype)


def build_minimal_model() -> Model:
    """Returns a `MinimalDetector` with the input size and the host-side input validation of `shipped_fast`."""
    shipped_card, _ = read_model(resolve_model_path("shipped_fast"))
    assert shipped_card.suitability
    validator = shipped_card.suitability.model_copy(update={"damage": None})
    card = shipped_card.model_copy(update={"model": MinimalDetectorSettings(), "suitability": validator})
    detector = card.model.build(len(card.classes))
    variables = detector.init(jax.random.key(0), make_dummy_batch(card.input_hw).images, True, method="candidates")
    return Model(card, variables)


def consume_results(results: Iterator[ScanResult], duration_s: float) -> Throughput:
    start_s = time.perf_counter()
    start_cpu_s = time.process_time()
    scan_count = 0
    while (elapsed_s := time.perf_counter() - start_s) < duration_s:
        scan_count += bool(next(results).verdict)  # includes the cost of computing the verdict
    return Throughput(scan_count / elapsed_s, 1000 * (time.process_time() - start_cpu_s) / scan_count)


def measure_throughput(files: list[Path], duration_s: float, use_processes: bool) -> Throughput:
    model = build_minimal_model()
    model.warm_up()
    threads_only = mock.patch(
        "thz_jax.inference.model.prefetch_map_in_processes", lambda function, scans, _: prefetch_map(function, scans)
    )
    with contextlib.nullcontext() if use_processes else threads_only:
        results = model.judge(itertools.cycle(files))
        consume_results(results, _WARMUP_S)
        return consume_results(results, duration_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="a directory of scans, such as the public dataset's JPEGImages")
    parser.add_argument("--cores", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seconds", type=float, default=3)
    args = parser.parse_args()
    files = sorted(args.directory.iterdir())[:_MAX_FILES]
    available_cores = sorted(os.sched_getaffinity(0))
    rows = []
    for core_count in args.cores:
        os.sched_setaffinity(0, available_cores[:core_count])
        worker_types = ("threads", "processes") if core_count > 1 else ("threads",)
        for worker_type in worker_types:
            scans_per_s, cpu_ms = run_in_subprocess(measure_throughput, files, args.seconds, worker_type == "processes")
            rows.append([core_count, worker_type, f"{scans_per_s:.0f}", f"{cpu_ms:.2f}"])
    print(Table("reading", ["cores", "workers", "scans/s", "main process CPU, ms/scan"], rows).to_text())


if __name__ == "__main__":
    main()
