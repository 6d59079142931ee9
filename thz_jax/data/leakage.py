"""Detects data leakage: evaluation scans that are also in a model's training set."""

from collections.abc import Collection, Sequence

from tfds_thz.errors import InputError
from tfds_thz.records import ScanRecord
from tfds_thz.splits.assignment import ALL_SPLITS, PAPERS_SPLIT_INSTRUCTIONS

MAX_OVERLAP_FRACTION = 0.01


def check_train_overlap(train_fingerprints: Collection[str], records: Sequence[ScanRecord], split: str) -> int:
    """Returns the number of `records` whose pixels are in the training set.

    Args:
      train_fingerprints: the pixel fingerprints of the model's training scans.
      records: the scans to evaluate on.
      split: the name of their split.

    Raises:
      InputError: `split` is not "train", and the overlap exceeds `MAX_OVERLAP_FRACTION` of the records.
    """
    fingerprints = set(train_fingerprints)
    overlap_count = sum(record.fingerprint in fingerprints for record in records)
    if split == "train" or overlap_count <= MAX_OVERLAP_FRACTION * len(records):
        return overlap_count
    if split == ALL_SPLITS:
        description = "scans"
        remedy = "Evaluate with --split=test."
    else:
        description = f"{split} scans"
        remedy = f"Use disjoint split lists. {PAPERS_SPLIT_INSTRUCTIONS}"
    raise InputError(
        f"{overlap_count} of the {len(records)} {description} ({overlap_count / len(records):.1%}) are among the "
        f"model's training scans, which would inflate the metrics; the limit is {MAX_OVERLAP_FRACTION:.0%}. {remedy}"
    )
