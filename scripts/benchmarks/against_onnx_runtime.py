"""Compares the latency of the shipped models, from file to verdict, with that of their exports in ONNX Runtime.

Both run in plain Python, without the allocator settings of the commands. Requires the onnx extra and an idle machine.
"""

import argparse
import os
from pathlib import Path

import thz_jax
from speed import SHIPPED_MODELS, BenchmarkCase
from speed.timing import measure_case, run_in_subprocess
from thz_jax.report.page import Table


def export_model(model_key: str, onnx_file: Path) -> None:
    model_name, fast = SHIPPED_MODELS[model_key]
    thz_jax.load(model_name, fast=fast).export(onnx_file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", type=Path, help="an image file of the public dataset")
    parser.add_argument("--exports", type=Path, default=Path("runs/exports"), help="caches the ONNX files")
    parser.add_argument("--models", nargs="+", choices=SHIPPED_MODELS, default=["default", "fast"])
    parser.add_argument("--precisions", nargs="+", default=["auto", "float32"])
    parser.add_argument("--repeats", type=int, default=21)
    args = parser.parse_args()
    os.environ["JAX_PLATFORMS"] = "cpu"
    rows = []
    device_names = set()
    for model_key in args.models:
        onnx_file = args.exports / f"{model_key}.onnx"
        if not onnx_file.exists():
            run_in_subprocess(export_model, model_key, onnx_file)
        onnx_case = BenchmarkCase(backend="onnx_runtime", task=model_key, mode="float32", batch_size=1)
        onnx_timing = run_in_subprocess(measure_case, onnx_case, args.repeats, onnx_file, args.scan)
        for precision in args.precisions:
            thz_case = BenchmarkCase(backend="ours", task=model_key, mode=precision, batch_size=1)
            thz_timing = run_in_subprocess(measure_case, thz_case, args.repeats, args.scan)
            speedup = onnx_timing.median_ms / thz_timing.median_ms
            rows.append([model_key, precision, str(thz_timing), str(onnx_timing), f"{speedup:.2f}"])
            device_names |= {thz_timing.device, onnx_timing.device}
    header = ["model", "thz-jax precision", "thz-jax, ms", "ONNX Runtime, ms", "speedup"]
    print(f"{os.cpu_count()} cores", *sorted(device_names), Table("speed", header, rows).to_text(), sep="\n")


if __name__ == "__main__":
    main()
