"""Measures the damage network's time for one scan, as a program of its own."""

import argparse
import timeit

import jax
import numpy as np

from thz_jax.cli import arguments
from thz_jax.quality.damage_network import load_damage_network

SCAN_HW = (880, 335)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=100)
    args = parser.parse_args()
    pixels = np.random.default_rng(0).integers(0, 256, (1, *SCAN_HW), np.uint8)
    region_xyxy = np.array([[0, 0, *SCAN_HW[::-1]]], np.int32)
    find_peaks = jax.jit(load_damage_network().find_peaks)
    times_s = timeit.repeat(lambda: jax.device_get(find_peaks(pixels, region_xyxy)), number=1, repeat=args.repeats)
    print(f"median {1000 * np.median(times_s):.1f} ms, minimum {1000 * min(times_s):.1f} ms")


if __name__ == "__main__":
    arguments.run_command(main)
