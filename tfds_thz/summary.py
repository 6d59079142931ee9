"""Formats the summary of a source that `inspect` and `convert` print."""

import textwrap
from collections import Counter, defaultdict

from tfds_thz.classes import get_display_names
from tfds_thz.source import Catalog
from tfds_thz.splits.assignment import SPLIT_NOTES, SPLITS, format_roboflow_leakage_note
from tfds_thz.splits.people import PEOPLE_FILE

_LINE_WIDTH = 120


def format_summary(catalog: Catalog) -> str:
    """Returns the counts per split and class, the origin of the split, leakage across splits, and all notes."""
    lines = _format_count_table(catalog)
    display_names = get_display_names(catalog.classes)
    if display_names != catalog.classes:
        lines += ["", textwrap.fill(f"Classes: {', '.join(display_names)}.", _LINE_WIDTH)]
    lines += ["", SPLIT_NOTES[catalog.split_kind]]
    if set(catalog.split_by_id.values()) == {"train"}:
        lines.append("All scans are in train, so training will split them about 80 / 10 / 10.")
    lines += _format_duplicates(catalog)
    lines.append(_format_subject_counts(catalog))
    lines.append(_format_carrier_counts(catalog))
    notes = [format_roboflow_leakage_note(catalog.split_by_id), *catalog.notes]
    lines += [f"Note: {note}" for note in notes if note]
    return "\n".join(lines)


def _format_count_table(catalog: Catalog) -> list[str]:
    rows = [["split", "scans", "with objects", "objects", *catalog.classes]]
    for split in (*SPLITS, None):
        records = catalog.get_split_records(split)
        if not records:
            continue
        label_counts = Counter(label for record in records for label in record.labels.tolist())
        counts = [len(records), sum(len(record.labels) > 0 for record in records), label_counts.total()]
        counts += [label_counts[label] for label in range(len(catalog.classes))]
        rows.append([split or "unlisted", *map(str, counts)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)) for row in rows]


def _format_duplicates(catalog: Catalog) -> list[str]:
    scans_by_fingerprint = defaultdict(list)
    for record in catalog.records:
        split = catalog.split_by_id.get(record.id, "unlisted")
        scans_by_fingerprint[record.fingerprint].append((split, record.id))
    duplicate_groups = [group for group in scans_by_fingerprint.values() if len(group) > 1]
    leaking_groups = [group for group in duplicate_groups if len({split for split, _ in group}) > 1]
    lines = [f"Groups of identical scans: {len(duplicate_groups)}, of which {len(leaking_groups)} cross splits."]
    for group in leaking_groups:
        lines.append("  " + " = ".join(f"{image_id} ({split})" for split, image_id in group))
    return lines


def _format_subject_counts(catalog: Catalog) -> str:
    splits_by_subject = defaultdict(set)
    for record in catalog.records:
        if record.name.subject and record.id in catalog.split_by_id:
            splits_by_subject[record.name.subject].add(catalog.split_by_id[record.id])
    if not splits_by_subject:
        return f"The person in each scan is unknown. List them in a {PEOPLE_FILE} to evaluate on unseen people."
    leaking_count = sum(len(splits) > 1 for splits in splits_by_subject.values())
    return f"People: {len(splits_by_subject)}, of whom {leaking_count} are in several splits."


def _format_carrier_counts(catalog: Catalog) -> str:
    clean_records = [
        record for record in catalog.records if record.id in catalog.split_by_id and not len(record.labels)
    ]
    empty_count = sum(record.is_empty for record in clean_records)
    carrier_count = len(clean_records) - empty_count
    return (
        f"Clean scans: {len(clean_records)}, of which {empty_count} are empty and {carrier_count} show a known carrier."
    )
