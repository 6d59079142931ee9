"""Appends the catalog of a later source to that of the earlier ones, whose scans keep their ids and splits."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tfds_thz.classes import normalize_name
from tfds_thz.names import ScanName, parse_name, strip_roboflow_suffix
from tfds_thz.records import ScanRecord, propagate_session_boxes
from tfds_thz.source import Catalog
from tfds_thz.splits.assignment import SPLITS, generate_split, group_related_scans
from tfds_thz.splits.people import PEOPLE_FILE


def append_catalog(earlier: Catalog, later: Catalog, source_number: int) -> Catalog:
    """Returns the union of two catalogs that have the same classes.

    A scan of `later` with the pixels of an earlier scan is a correction: its annotations replace the earlier ones.

    Args:
      earlier: the union of all earlier sources.
      later: the next source.
      source_number: its 1-based position. Ids are prefixed with this and not with its path, so that it can be moved.
    """
    prefix = f"source{source_number}"
    while any(record.id.startswith(f"{prefix}/") for record in earlier.records):
        prefix += "_"
    earlier_fingerprints = {record.fingerprint for record in earlier.records}
    new_ids = [record.id for record in later.records if record.fingerprint not in earlier_fingerprints]
    earlier_stems = {file.stem for file in earlier.image_files.values()}
    renamed_ids = {scan_id for scan_id in new_ids if later.image_files[scan_id].stem in earlier_stems}
    later_by_id = _reconcile_names(earlier.records, later.records, prefix)
    correction_ids = _match_corrections(earlier, later)

    record_by_id = {record.id: record for record in earlier.records}
    changed_count = 0
    for scan_id, later_id in correction_ids.items():
        changed_count += sorted(record_by_id[scan_id].objects) != sorted(later_by_id[later_id].objects)
        record_by_id[scan_id] = _apply_correction(record_by_id[scan_id], later_by_id[later_id])

    later_id_by_id = dict(correction_ids)
    image_files = dict(earlier.image_files)
    plain_png_ids = set(earlier.plain_png_ids)
    for later_id in new_ids:
        scan_id = f"{prefix}/{later_id}" if later_id in renamed_ids else later_id
        later_id_by_id[scan_id] = later_id
        record_by_id[scan_id] = _rename_record(later_by_id[later_id], scan_id, later_by_id[later_id].name)
        file = later.image_files[later_id]
        image_files[scan_id] = replace(file, path=prefix / file.path.relative_to(file.path.anchor))
        if later_id in later.plain_png_ids:
            plain_png_ids.add(scan_id)

    # The splits that `later` gives its new scans, and the scans that were unlisted until now.
    new_split_by_id = {
        scan_id: later.split_by_id[later_id]
        for scan_id, later_id in later_id_by_id.items()
        if later_id in later.split_by_id and scan_id not in earlier.split_by_id
    }
    is_train_only = set(later.split_by_id.values()) <= {"train"}
    defines_split = later.split_kind != "generated" and not is_train_only
    if not defines_split:
        new_split_by_id = _extend_split(
            split_by_id=earlier.split_by_id,
            record_by_id=record_by_id,
            new_ids=list(new_split_by_id),
            prefer_train=later.split_kind != "generated",
        )

    notes = [
        f"{len(new_ids)} scans are new, and {len(later.records) - len(new_ids)} are in an earlier source; "
        f"the annotations of {changed_count} earlier scans are replaced by different ones"
    ]
    if renamed_ids:
        notes.append(
            f"{len(renamed_ids)} scans have the file name of an earlier scan but other pixels, so they are not "
            f"corrections. They have ids such as {prefix}/{min(renamed_ids)}"
        )
    has_subjects = any(record.name.subject for record in earlier.records)
    if has_subjects and (anonymous_count := sum(not later_by_id[scan_id].name.subject for scan_id in new_ids)):
        notes.append(
            f"the person in {anonymous_count} scans is unknown, and may be in another split too; add a {PEOPLE_FILE}"
        )
    return Catalog(
        classes=earlier.classes,
        records=propagate_session_boxes([record_by_id[scan_id] for scan_id in sorted(record_by_id)]),
        image_files=image_files,
        annotation_paths=earlier.annotation_paths | later.annotation_paths,
        plain_png_ids=frozenset(plain_png_ids),
        split_by_id=earlier.split_by_id | new_split_by_id,
        split_kind="generated" if earlier.split_kind == "generated" and not defines_split else "merged",
        notes=[*earlier.notes, *later.notes, *(f"source {source_number}: {note}" for note in notes)],
    )


def _match_corrections(earlier: Catalog, later: Catalog) -> dict[str, str]:
    """Maps the id of each corrected scan to its id in `later`. An unlisted scan is unused, so it corrects nothing."""
    later_ids_by_fingerprint = defaultdict(list)
    for record in later.records:
        if record.id in later.split_by_id:
            later_ids_by_fingerprint[record.fingerprint].append(record.id)
    return {
        record.id: record.id if record.id in later_ids else later_ids[0]
        for record in earlier.records
        if (later_ids := later_ids_by_fingerprint.get(record.fingerprint))
    }


def _apply_correction(original: ScanRecord, correction: ScanRecord) -> ScanRecord:
    """Returns `original` with the objects of `correction`, which also supplies any metadata that is missing."""
    known_fields = {field: value for field, value in vars(original.name).items() if value not in ("", (), None)}
    person_xyxy = original.person_xyxy if correction.person_xyxy is None else correction.person_xyxy
    name = replace(correction.name, **known_fields)
    return _rename_record(replace(correction, person_xyxy=person_xyxy), original.id, name)


def _rename_record(record: ScanRecord, scan_id: str, name: ScanName) -> ScanRecord:
    return replace(record, id=scan_id, explicit_name=None if name == parse_name(scan_id) else name)


def _reconcile_names(
    earlier_records: Sequence[ScanRecord], later_records: Sequence[ScanRecord], prefix: str
) -> dict[str, ScanRecord]:
    """Returns `later_records` by id, with subjects and screenings that are consistent with `earlier_records`.

    The views of a screening may be in different sources. But a screening that repeats a view of an earlier one with
    other pixels only shares its id, and gets `prefix`.
    """
    subject_spellings = {normalize_name(record.name.subject): record.name.subject for record in earlier_records}
    earlier_views = {(record.name.session, record.name.view) for record in earlier_records}
    earlier_sessions = {record.fingerprint: record.name.session for record in earlier_records}
    merged_sessions: dict[str, str] = {}
    for record in later_records:
        session = record.name.session
        if session and earlier_sessions.get(record.fingerprint):
            merged_sessions[session] = earlier_sessions[record.fingerprint]
        elif session and (session, record.name.view) in earlier_views:
            merged_sessions.setdefault(session, f"{prefix}/{session}")

    def reconcile_name(name: ScanName) -> ScanName:
        subject = subject_spellings.get(normalize_name(name.subject), name.subject)
        return replace(name, subject=subject, session=merged_sessions.get(name.session, name.session))

    return {record.id: _rename_record(record, record.id, reconcile_name(record.name)) for record in later_records}


def _list_group_keys(record: ScanRecord) -> list[tuple[str, str]]:
    """Returns the (kind, value) pairs that relate a scan to others, strongest first. Unknown values are empty.

    The file stem is among them because a tool that re-encodes a corrected scan changes its pixels.
    """
    name = record.name
    stem = strip_roboflow_suffix(record.id.rpartition("/")[2])
    return [("subject", name.subject), ("session", name.session), ("sitting", name.sitting), ("stem", stem)]


def _extend_split(
    split_by_id: Mapping[str, str], record_by_id: Mapping[str, ScanRecord], new_ids: Sequence[str], prefer_train: bool
) -> dict[str, str]:
    """Returns a split for each of `new_ids`: that of the earlier scans related to it, or else a generated one.

    Args:
      split_by_id: the splits of the earlier scans.
      record_by_id: the earlier and the new scans.
      new_ids: the scans to assign.
      prefer_train: assign unrelated scans to train, unless val and test would then both be empty.
    """
    splits_by_key: dict[tuple[str, str], set[str]] = defaultdict(set)
    for scan_id, split in split_by_id.items():
        for kind, value in _list_group_keys(record_by_id[scan_id]):
            if value:
                splits_by_key[kind, value].add(split)

    records = []
    for scan_id in new_ids:
        record = record_by_id[scan_id]
        if len(splits_by_key["subject", record.name.subject]) > 1:
            # The earlier split does not separate this subject, so each of their screenings is assigned on its own.
            record = replace(record, explicit_name=replace(record.name, subject=record.name.session))
        records.append(record)

    new_split_by_id: dict[str, str] = {}
    unrelated_records = []
    subject_keys = {record.id: f"subject {record.name.subject}" for record in records if record.name.subject}
    for group in group_related_scans(records, subject_keys).values():
        keys_by_kind = zip(*(_list_group_keys(record_by_id[record.id]) for record in group), strict=True)
        keys = [key for kind_keys in keys_by_kind for key in kind_keys]
        if any(record.name.subject for record in group):  # the scans of two known subjects may share a file name
            keys = [(kind, value) for kind, value in keys if kind != "stem"]
        if splits := next((splits_by_key[key] for key in keys if len(splits_by_key[key]) == 1), None):
            new_split_by_id |= {record.id: min(splits) for record in group}
        else:
            unrelated_records += group

    empty_splits = [split for split in SPLITS if split not in split_by_id.values()]
    if prefer_train and not {"val", "test"} <= set(empty_splits):
        return new_split_by_id | {record.id: "train" for record in unrelated_records}
    return new_split_by_id | generate_split(unrelated_records, required_splits=empty_splits)
