"""Measures the end-to-end throughput of `model.detect` on a directory in each precision, and compares the verdicts."""

import argparse
import statistics
import time
from pathlib import Path

import jax

import thz_jax


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="a directory of scans")
    parser.add_argument("--model", metavar="RUN", help="default: the shipped model")
    parser.add_argument("--precisions", nargs="+", default=["bfloat16", "float32"])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    verdicts_by_precision = []
    for precision in args.precisions:
        model = thz_jax.load(args.model, precision=precision)
        throughputs = []
        for _ in range(1 + args.repeats):
            start_s = time.perf_counter()
            results = model.detect(args.directory)
            assert isinstance(results, list), f"{args.directory} must be a directory"
            throughputs.append(len(results) / (time.perf_counter() - start_s))
        verdicts_by_precision.append([result.verdict for result in results])
        median_throughput = statistics.median(throughputs[1:])  # the first iteration includes compilation
        print(f"{precision} on {jax.devices()[0].device_kind}: {median_throughput:.0f} scans/s", flush=True)
    mismatch_count = sum(len(set(verdicts)) > 1 for verdicts in zip(*verdicts_by_precision, strict=True))
    print(f"The verdicts differ on {mismatch_count} of {len(verdicts_by_precision[0])} scans.")


if __name__ == "__main__":
    main()
