"""Assigns screenings to cross-validation folds, for datasets that do not identify their subjects."""

from collections.abc import Sequence
from dataclasses import replace

from tfds_thz.errors import InputError
from tfds_thz.records import ScanRecord
from tfds_thz.splits.assignment import generate_split, group_related_scans


def group_by_screening(records: Sequence[ScanRecord]) -> list[list[ScanRecord]]:
    """Returns the scans of each screening, with their duplicates and augmented copies. Any other scan is a group."""
    session_keys = {record.id: f"session {record.name.session}" for record in records if record.name.session}
    return list(group_related_scans(records, session_keys).values())


def generate_split_by_screening(records: Sequence[ScanRecord]) -> dict[str, str]:
    """Returns `generate_split` with each screening in the role of a subject, so that one subject can be split."""
    return generate_split(
        [replace(record, explicit_name=replace(record.name, subject=record.name.session)) for record in records]
    )


def assign_screenings_to_folds(records: Sequence[ScanRecord], fold_count: int) -> list[set[str]]:
    """Returns the scan ids of each fold. Screenings are assigned round-robin, stratified by whether they have objects.

    The result does not depend on the order of `records`, or on their splits.
    """

    def get_sort_key(group: Sequence[ScanRecord]) -> tuple[bool, str]:
        return any(len(record.labels) for record in group), min(record.fingerprint for record in group)

    groups = sorted(group_by_screening(records), key=get_sort_key)
    if not 2 <= fold_count <= len(groups):
        raise InputError(f"--folds must be from 2 to the number of screenings, {len(groups)}, got {fold_count}")
    return [{record.id for group in groups[index::fold_count] for record in group} for index in range(fold_count)]
