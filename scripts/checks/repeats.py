"""Measures the speckle hash on the public dataset: copies must be repeats, and distinct scans must not.

Prints the Hamming distances on train and val, on which the threshold is chosen, and on all scans. Exits with 1 if a
pair of distinct scans is a repeat, or if an identical pair or a JPEG 75 copy is not.
"""

import argparse
import io
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from tfds_thz.names import parse_name
from tfds_thz.scans.images import compute_fingerprint, decode_scan
from thz_jax.cli.arguments import run_command
from thz_jax.inference.input_files import find_scan_files
from thz_jax.quality.speckle_hash import MAX_COPY_DISTANCE, compute_hash_distance, compute_speckle_hash
from thz_jax.report.page import Table

MARGINS_PX = ((13, 30), (21, 9))
REQUIRED_COPY = "JPEG 75"


def compress_image(pixels: np.ndarray, file_format: str, quality: int) -> np.ndarray:
    """Returns the pixels after a round trip through a lossy format."""
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, file_format, quality=quality)
    return np.asarray(Image.open(buffer).convert("L"))


def resize_image(pixels: np.ndarray, scale: float) -> np.ndarray:
    """Resizes both sides by `scale`."""
    height, width = pixels.shape
    size_wh = (round(scale * width), round(scale * height))
    return np.asarray(Image.fromarray(pixels).resize(size_wh, Image.Resampling.BILINEAR))


COPY_TRANSFORMS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    REQUIRED_COPY: lambda pixels: compress_image(pixels, "JPEG", 75),
    "JPEG 30": lambda pixels: compress_image(pixels, "JPEG", 30),
    "mirrored, with a black margin": lambda pixels: np.pad(pixels[:, ::-1], MARGINS_PX),
    "a white margin, then JPEG 75": lambda pixels: compress_image(
        np.pad(pixels, MARGINS_PX, constant_values=255), "JPEG", 75
    ),
    "0.75 of the size, then JPEG 75": lambda pixels: compress_image(resize_image(pixels, 0.75), "JPEG", 75),
    "half the size": lambda pixels: resize_image(pixels, 0.5),
}


class ScanMeasurement(NamedTuple):
    """The hash of one scan, the CPU time that it took, and its distance to each kind of copy that was made."""

    image_id: str
    fingerprint: str
    speckle_hash: bytes
    hash_time_s: float
    distance_by_copy: dict[str, int]


def measure_scan(file: Path, copy_names: list[str]) -> ScanMeasurement:
    """Hashes a scan and its copies of the kinds `copy_names`."""
    pixels = decode_scan(file.read_bytes(), str(file))
    start_s = time.process_time()
    speckle_hash = compute_speckle_hash(pixels)
    hash_time_s = time.process_time() - start_s
    copy_hashes = {name: compute_speckle_hash(COPY_TRANSFORMS[name](pixels)) for name in copy_names}
    distance_by_copy = {name: compute_hash_distance(speckle_hash, value) for name, value in copy_hashes.items()}
    return ScanMeasurement(file.stem, compute_fingerprint(pixels), speckle_hash, hash_time_s, distance_by_copy)


def collect_distances(scans: list[ScanMeasurement]) -> dict[str, np.ndarray]:
    """Returns the Hamming distances of each kind of pair."""
    hash_bytes = np.array([np.frombuffer(scan.speckle_hash, np.uint8) for scan in scans])
    signs = 2 * np.unpackbits(hash_bytes, axis=1).astype(np.float32) - 1
    first, second = np.triu_indices(len(scans), 1)
    distances = ((signs.shape[1] - signs @ signs.T) / 2)[first, second].astype(int)

    def compare_keys(keys: list[str]) -> np.ndarray:
        key_indices = np.unique(keys, return_inverse=True)[1]
        return key_indices[first] == key_indices[second]

    names = [parse_name(scan.image_id) for scan in scans]
    is_identical = compare_keys([scan.fingerprint for scan in scans])
    is_twin = compare_keys([f"{name.sitting} {name.view}" for name in names])
    is_twin &= ~compare_keys([str(name.carries) for name in names])
    distances_by_kind = {
        "P/N twins": distances[is_twin & ~is_identical],
        "other distinct scans": distances[~is_twin & ~is_identical],
        "identical files": distances[is_identical],
    }
    for name in COPY_TRANSFORMS:
        copy_distances = [scan.distance_by_copy[name] for scan in scans if name in scan.distance_by_copy]
        distances_by_kind[name] = np.array(copy_distances)
    return {kind: values for kind, values in distances_by_kind.items() if len(values)}


def format_distances(title: str, distances_by_kind: dict[str, np.ndarray]) -> str:
    """Formats one row per kind of pair."""
    rows = [
        [kind, *map(str, (len(values), (values <= MAX_COPY_DISTANCE).sum(), values.min(), values.max()))]
        for kind, values in distances_by_kind.items()
    ]
    return Table("", (title, "pairs", "repeats", "min distance", "max distance"), rows).to_text()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the public dataset, with JPEGImages/ and ImageSets/Main/")
    parser.add_argument("--stride", type=int, default=10, help=f"copies other than {REQUIRED_COPY} use every n-th scan")
    args = parser.parse_args()
    selection_ids = {
        Path(line).stem
        for split in ("train", "val")
        for line in (args.source / "ImageSets/Main" / f"{split}.txt").read_text().split()
    }
    scans = [
        measure_scan(file, [REQUIRED_COPY] if index % args.stride else list(COPY_TRANSFORMS))
        for index, file in enumerate(find_scan_files([args.source / "JPEGImages"]))
    ]
    selection_scans = [scan for scan in scans if scan.image_id in selection_ids]
    print(format_distances("train and val", collect_distances(selection_scans)))
    distances_by_kind = collect_distances(scans)
    print(format_distances("all scans", distances_by_kind))
    hash_time_ms = 1000 * np.median([scan.hash_time_s for scan in scans])
    print(f"A repeat has a distance of at most {MAX_COPY_DISTANCE}. A hash takes {hash_time_ms:.1f} ms of CPU time.")

    min_distinct = min(distances_by_kind[kind].min() for kind in ("P/N twins", "other distinct scans"))
    max_copy = max(distances_by_kind[kind].max() for kind in ("identical files", REQUIRED_COPY))
    return 0 if max_copy <= MAX_COPY_DISTANCE < min_distinct else 1


if __name__ == "__main__":
    run_command(main)
