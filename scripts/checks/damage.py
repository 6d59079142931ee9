"""Counts, for each form of corruption, how many scans with a detected threat get the verdict clear once corrupted.

With --threats=0 it counts the valid scans that fail input validation instead.
"""

import argparse
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from corruptions import CORRUPTION_GROUPS, BoxXyxy, Corruption, resize_scan, round_trip_jpeg

from tfds_thz.errors import InputError
from tfds_thz.records import sample_records
from thz_jax.cli import arguments
from thz_jax.cli.flags import add_data_flags, get_data_overrides
from thz_jax.cli.runtime import set_up_process
from thz_jax.data.dataset import Dataset
from thz_jax.evaluation.eval_dataset import load_eval_dataset
from thz_jax.inference.model import Model
from thz_jax.inference.preprocessing import Preprocessor, apply_damage_limit
from thz_jax.inference.result import ALARM, CLEAR
from thz_jax.quality.damage_network import load_damage_network
from thz_jax.quality.input_validation import InputValidator

JPEG_QUALITY = 75

ThreatScan = tuple[np.ndarray, BoxXyxy]


class VerdictCounts(NamedTuple):
    """How many scans fail input validation, and how many get the verdict clear. The others are valid and alarm."""

    rejected: int
    clear: int


def is_rejected(preprocessor: Preprocessor, scan: np.ndarray) -> bool:
    """Returns whether `scan` fails input validation. The detector does not run."""
    network_input = preprocessor.load_and_preprocess(scan).network_input
    if network_input is None or not network_input.is_suitable:
        return True
    peak = load_damage_network().find_peak(network_input.images.pixels, network_input.region_xyxy)
    return not apply_damage_limit(network_input, peak, preprocessor.input_validator.damage_threshold).is_suitable


def select_detected_threats(model: Model, dataset: Dataset, split: str, max_count: int) -> list[ThreatScan]:
    """Returns the pixels and box of valid scans that have one object and raise an alarm.

    They are taken in fingerprint order, which mixes the subjects and is independent of the scores.
    """
    threats: list[ThreatScan] = []
    for record in sample_records(dataset.get_split(split)):
        if len(threats) >= max_count:
            break
        if len(record.labels) != 1:
            continue
        pixels = dataset.reader.read_pixels(record)
        result = model.predict_one(pixels)
        if result.verdict == ALARM and not result.cause:
            threats.append((pixels, tuple(record.boxes_xyxy[0].astype(int).tolist())))
    return threats


def format_rejection_counts(preprocessor: Preprocessor, scans: Iterable[np.ndarray]) -> str:
    """Returns how many valid `scans` fail input validation: unchanged, as JPEG, and resized with the size stated."""
    rejection_counts: Counter[str] = Counter()
    scan_count = 0
    for pixels in scans:
        scan_count += 1
        variants = {
            "unchanged": pixels,
            f"after JPEG {JPEG_QUALITY}": round_trip_jpeg(pixels, JPEG_QUALITY),
            "resized by 0.75, with --scan-size": resize_scan(pixels, 0.75),
        }
        for name, variant in variants.items():
            rejection_counts[name] += is_rejected(preprocessor._replace(scan_size_hw=variant.shape), variant)
    return "; ".join(f"{count} of {scan_count} {name}" for name, count in rejection_counts.items())


def print_unseen_subject_rejections(preprocessor: Preprocessor, dataset: Dataset, subjects: Sequence[str]) -> None:
    """Prints how many scans of `subjects` fail input checks that were fitted on the other subjects' train scans."""
    train_records = [record for record in dataset.get_split("train") if record.name.subject not in subjects]
    validator = InputValidator.from_scans(map(dataset.reader.read_pixels, train_records), preprocessor.canvas_hw)
    records = [record for record in dataset.get_split("all") if record.name.subject in subjects]
    scans = map(dataset.reader.read_pixels, records)
    counts_text = format_rejection_counts(preprocessor._replace(input_validator=validator), scans)
    print(f"Rejected scans of {' and '.join(subjects)}: {counts_text}.")


def count_verdicts(model: Model, scans: Iterable[np.ndarray], is_size_stated: bool) -> VerdictCounts:
    """Runs input validation on `scans`, and the detector only on those that pass it, since no other can be clear.

    Args:
      model: its preprocessor is replaced during the call.
      scans: uint8 [H, W] or [H, W, 3] each.
      is_size_stated: whether to accept each scan's size, as `--scan-size` does.
    """
    original_preprocessor = model.preprocessor
    rejected_count = 0
    clear_count = 0
    try:
        for scan in scans:
            if is_size_stated:
                model.preprocessor = original_preprocessor._replace(scan_size_hw=scan.shape[:2])
            if is_rejected(model.preprocessor, scan):
                rejected_count += 1
            elif model.predict_one(scan).verdict == CLEAR:
                clear_count += 1
    finally:
        model.preprocessor = original_preprocessor
    return VerdictCounts(rejected_count, clear_count)


def print_corruption_rows(model: Model, threats: Sequence[ThreatScan], name: str, corruption: Corruption) -> None:
    """Prints a Markdown table row for `corruption`, and a second one with `--scan-size` if it changes the size."""
    scans = [np.ascontiguousarray(corruption(pixels, box_xyxy)) for pixels, box_xyxy in threats]
    jpeg_scans = [round_trip_jpeg(scan, JPEG_QUALITY) for scan in scans]
    is_resized = any(scan.shape[:2] != pixels.shape for scan, (pixels, _) in zip(scans, threats, strict=True))
    for is_size_stated in (False, True) if is_resized else (False,):
        counts = (*count_verdicts(model, scans, is_size_stated), *count_verdicts(model, jpeg_scans, is_size_stated))
        label = f"{name}, with --scan-size" if is_size_stated else name
        print(f"| {label} | {' | '.join(map(str, counts))} |", flush=True)


def select_corruptions(patterns: Sequence[str]) -> dict[str, Corruption]:
    """Returns the corruptions whose "GROUP: NAME" contains a match of any of `patterns`, by that label."""
    corruptions = {
        f"{group_name}: {name}": corruption
        for group_name, group in CORRUPTION_GROUPS.items()
        for name, corruption in group.items()
    }
    selected: dict[str, Corruption] = {}
    for pattern in patterns:
        try:
            matches = {label: corruption for label, corruption in corruptions.items() if re.search(pattern, label)}
        except re.error as error:
            raise InputError(f"--forms: {pattern!r} is not a regular expression: {error}") from None
        if not matches:
            raise InputError(f"--forms: {pattern!r} matches no form; the groups are {', '.join(CORRUPTION_GROUPS)}")
        selected |= matches
    return selected


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    arguments.add_model_flag(parser)
    arguments.add_mode_flags(parser, threshold=True)
    add_data_flags(parser)
    parser.set_defaults(split="val")
    parser.add_argument(
        "--threats", type=int, default=20, help="the number of scans to corrupt; 0 checks the valid scans instead"
    )
    parser.add_argument(
        "--forms",
        nargs="+",
        default=[""],
        metavar="REGEX",
        help=f"select corruptions by 'GROUP: NAME' (default: all). The groups are {', '.join(CORRUPTION_GROUPS)}",
    )
    parser.add_argument(
        "--without",
        nargs="+",
        metavar="PERSON",
        help="check these subjects' valid scans instead, with checks fitted on the other subjects",
    )
    args = parser.parse_args()
    corruptions = select_corruptions(args.forms)
    set_up_process()
    model = arguments.load_model_from_args(args)
    dataset = load_eval_dataset([model.card], get_data_overrides(args))

    if args.without:
        print_unseen_subject_rejections(model.preprocessor, dataset, args.without)
        return
    if args.threats == 0:
        scans = map(dataset.reader.read_pixels, dataset.get_split(args.split))
        print(f"Rejected {args.split} scans: {format_rejection_counts(model.preprocessor, scans)}.")
        return

    threats = select_detected_threats(model, dataset, args.split, args.threats)
    if not threats:
        raise InputError(f"no valid {args.split} scan with one object raises an alarm")
    print(f"| of {len(threats)} threats | rejected | clear | rejected after JPEG {JPEG_QUALITY} | clear after it |")
    print("|---|---|---|---|---|")
    for name, corruption in corruptions.items():
        print_corruption_rows(model, threats, name, corruption)


if __name__ == "__main__":
    arguments.run_command(main)
