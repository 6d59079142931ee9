"""Measures the drift monitor on the public dataset: its delay after a scanner change, and its false warnings.

In each of five folds, the drift baseline is fitted without two subjects. Their scans are then fed to the monitor in
acquisition order: once unchanged, and once for each simulated change, which starts after 50 scans. The test split is
not used. No network runs, so this covers only the image statistics. --model also covers the monitoring of scores.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Final

import numpy as np
from scipy.ndimage import gaussian_filter

import thz_jax
from tfds_thz.records import ScanRecord
from tfds_thz.scans.intensity import normalize_intensity
from thz_jax.cli.runtime import set_up_process
from thz_jax.data.dataset import Dataset, open_dataset
from thz_jax.data.settings import DataSettings
from thz_jax.evaluation.calibration import fit_drift_baseline
from thz_jax.inference.model_file import ModelCard
from thz_jax.inference.result import ScanResult
from thz_jax.metrics.operating_point import OperatingPoint
from thz_jax.quality.drift_baseline import dequantize_levels, estimate_noise_stddev
from thz_jax.quality.drift_monitor import DRIFT_WINDOW_SIZE, DriftMonitor

NUM_FOLDS = 5
MAX_DELAY_SCANS = 100
INTENSITY_RULE: Final = 2
RNG = np.random.default_rng(0)

SCANNER_CHANGES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "blur of σ 2, with the scan's own grain": lambda scan: gaussian_filter(scan, 2) + scan - gaussian_filter(scan, 0.7),
    "blur of σ 2, with as much white noise": lambda scan: (
        gaussian_filter(scan, 2) + RNG.normal(0, estimate_noise_stddev(scan), scan.shape)
    ),
    "blur of σ 1": lambda scan: gaussian_filter(scan, 1),
    "tone exponent 0.8": lambda scan: dequantize_levels(scan, RNG) ** 0.8,
    "tone exponent 1.25": lambda scan: dequantize_levels(scan, RNG) ** 1.25,
    "an S-shaped tone curve": lambda scan: dequantize_levels(scan, RNG) - 15 * np.sin(scan * 2 * np.pi / 255),
    "twice the white noise": lambda scan: scan + RNG.normal(0, 3**0.5 * estimate_noise_stddev(scan), scan.shape),
    "twice the scan's own grain": lambda scan: 2 * scan - gaussian_filter(scan, 0.7),
    "twice the level around the body": lambda scan: scan * (1 + (gaussian_filter(scan, 4) < 40)),
}


def make_empty_result(pixels: np.ndarray) -> ScanResult:
    """Returns a result without detections, which passes `pixels` to the monitor without running a network."""
    height, width = pixels.shape
    return ScanResult(
        boxes_xyxy=np.zeros((0, 4)),
        scores=np.zeros(0),
        labels=np.zeros(0, int),
        classes=(),
        operating_point=OperatingPoint(),
        intensity_rule=INTENSITY_RULE,
        size_hw=(height, width),
        window_xyxy=(0, 0, width, height),
        pixels=pixels,
    )


def feed_until_warning(monitor: DriftMonitor, scans: Iterable[np.ndarray]) -> int | None:
    """Feeds `scans` to `monitor` until it warns. Returns the number of scans fed, or None if it never warns."""
    for scan_count, pixels in enumerate(scans, start=1):
        if monitor.add_result(make_empty_result(pixels)):
            return scan_count
    return None


def get_records_in_acquisition_order(dataset: Dataset, subjects: Sequence[str]) -> list[ScanRecord]:
    """Returns the train and val records of `subjects`, sorted by the timestamp that ends their IDs."""
    records = [record for split in ("train", "val") for record in dataset.get_split(split)]
    records = [record for record in records if record.name.subject in subjects]
    return sorted(records, key=lambda record: record.id.rpartition("_")[2])


def measure_delay(
    card: ModelCard, scans: Sequence[np.ndarray], change: Callable[[np.ndarray], np.ndarray]
) -> int | None:
    """Returns the number of changed scans until the first warning, after a window of unchanged ones."""
    monitor = DriftMonitor(card, "fast")
    feed_until_warning(monitor, scans[:DRIFT_WINDOW_SIZE])
    changed_scans = (
        normalize_intensity(change(scan.astype(float)).clip(0), INTENSITY_RULE)
        for scan in scans[DRIFT_WINDOW_SIZE : DRIFT_WINDOW_SIZE + MAX_DELAY_SCANS]
    )
    return feed_until_warning(monitor, changed_scans)


def check_image_drift(dataset: Dataset, card: ModelCard) -> None:
    """Prints the false warnings on unchanged scans, and the detection delay of each of `SCANNER_CHANGES`."""
    train_records = dataset.get_split("train")
    subjects = sorted({record.name.subject for record in train_records})
    delays_by_change = defaultdict(list)
    false_warning_count = 0
    scan_count = 0
    for fold_index in range(NUM_FOLDS):
        held_out_subjects = subjects[fold_index::NUM_FOLDS]
        fit_records = [record for record in train_records if record.name.subject not in held_out_subjects]
        baseline = fit_drift_baseline(fit_records, dataset, card.input_hw)
        fold_card = card.model_copy(update={"scanner": baseline, "calibration": {}})
        for subject in held_out_subjects:
            records = get_records_in_acquisition_order(dataset, [subject])
            scans = [dataset.reader.read_pixels(record) for record in records]
            scan_count += len(scans)
            if feed_until_warning(DriftMonitor(fold_card, "fast"), scans) is not None:
                false_warning_count += 1
            for name, change in SCANNER_CHANGES.items():
                delays_by_change[name].append(measure_delay(fold_card, scans, change))

    print(f"Unchanged: {false_warning_count} of {len(subjects)} subjects flagged, in {scan_count} scans.")
    for name, delays in delays_by_change.items():
        flagged_delays = [delay for delay in delays if delay is not None]
        line = f"{name}: {len(flagged_delays)} of {len(delays)} flagged"
        if flagged_delays:
            line += f", after {min(flagged_delays)} to {max(flagged_delays)} scans"
        print(line)


def check_score_drift(dataset: Dataset, model: thz_jax.Model) -> None:
    """Prints the warnings, on images and scores, that `model` raises on the scans of its held-out subjects."""
    records = get_records_in_acquisition_order(dataset, model.card.holdout_subjects)
    monitor = DriftMonitor(model.card, model.mode)
    results = model.judge(map(dataset.reader.read_pixels, records))
    warnings = [warning for result in results for warning in monitor.add_result(result)]
    print(f"{model.name}: {len(warnings)} warnings in {len(records)} scans of unseen subjects.", *warnings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", metavar="VOC_DIR")
    parser.add_argument("--model", metavar="RUN", help="check this run on its data.holdout_subjects instead")
    args = parser.parse_args()
    set_up_process()
    dataset = open_dataset(DataSettings(source=args.source))
    model = thz_jax.load(args.model, fast=True)
    if not args.model:
        check_image_drift(dataset, model.card)
    elif model.card.holdout_subjects:
        check_score_drift(dataset, model)
    else:
        parser.error(f"--model={args.model} must have been trained with data.holdout_subjects")


if __name__ == "__main__":
    main()
