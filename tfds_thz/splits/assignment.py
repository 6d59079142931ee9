"""Assigns scans to train, val and test: from list files, a YAML file or the directory layout, or by hashing."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath

from tfds_thz.annotations.image_index import ImageIndex, get_identifying_directories, parse_path, parse_split_name
from tfds_thz.classes import normalize_name
from tfds_thz.errors import ErrorCollector, InputError
from tfds_thz.files.sources import SourceFile, compute_digest, normalize_scan_id, prefer_directory
from tfds_thz.names import strip_roboflow_suffix
from tfds_thz.records import ScanRecord

SPLITS = ("train", "val", "test")
ALL_SPLITS = "all"
"""Selects the union of train, val and test."""
SPLIT_BY_LIST_STEM = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
SPLIT_NOTES = {
    "papers": "This is the papers' split.",
    "lists": "This is not the papers' split: it comes from the source's list files.",
    "layout": "This is not the papers' split: it comes from the source's directories, file names or YAML file.",
    "generated": "This is not the papers' split: the source defines no split, so one was generated.",
    "merged": "This is not the papers' split: it combines the splits of several sources.",
    "subset": "This is not the papers' split: data.max_scans selects a subset of each split.",
    "held-out": "This is not the papers' split: all scans of the held-out subjects form the test split.",
    "fold": "This is not the papers' split: one fold of screenings, whose people may be in train, is the test split.",
}
"""Describes each split kind. The keys are stored in prepared datasets and results."""
PAPERS_SPLIT_INSTRUCTIONS = (
    "The papers' lists are a separate download at https://github.com/LingLIx/THz_Dataset; "
    "put train.txt, val.txt and test.txt in ImageSets/Main/ of the unpacked dataset."
)
_PAPERS_SPLIT_DIGEST = "0cf54b2c2170d673"
_SPLIT_BY_HASH_BUCKET = ("test", "val", *["train"] * 8)


def describe_split(kind: str, split: str) -> str:
    """Returns a sentence on the origin of `split`, given its `kind`, a key of `SPLIT_NOTES`."""
    if split == ALL_SPLITS:
        return "These are all scans of the source, regardless of their split."
    return SPLIT_NOTES[kind]


def find_split_lists(files: Sequence[SourceFile]) -> list[SourceFile]:
    """Returns the text files that are named after a split."""
    list_files = [file for file in files if file.suffix == ".txt" and file.stem.lower() in SPLIT_BY_LIST_STEM]
    return prefer_directory(list_files, "main")


def read_split_lists(
    split_lists: Sequence[tuple[str, SourceFile]], images: ImageIndex, errors: ErrorCollector
) -> dict[str, str]:
    """Returns the split of each listed image id, given (split, list file) pairs."""
    split_by_id: dict[str, str] = {}
    for split, file in split_lists:
        with errors.collect_errors():
            for line in file.read_lines():
                with errors.collect_errors():
                    if image_id := _parse_list_line(line, file, images):
                        _assign_split(split_by_id, image_id, split)
    return split_by_id


def _parse_list_line(line: str, file: SourceFile, images: ImageIndex) -> str | None:
    """Returns the image id on a line, or None for a comment. `#` starts a comment unless it is part of the name."""
    if line in images.files:
        return line
    entry = re.sub(r"(^|\s)#.*", "", line).strip()
    if not entry:
        return None
    for reference in (entry.strip('"'), line):
        if image_id := images.resolve_path(parse_path(reference), file.path):
            return image_id
    raise InputError(f"{file.path}: lists {line!r}, but there is no such image")


def _assign_split(split_by_id: dict[str, str], image_id: str, split: str) -> None:
    if split_by_id.setdefault(image_id, split) != split:
        raise InputError(f"{image_id} is listed in both {split_by_id[image_id]} and {split}")


def read_yaml_splits(
    split_paths: Mapping[str, Sequence[PurePosixPath]],
    files: Sequence[SourceFile],
    images: ImageIndex,
    errors: ErrorCollector,
) -> dict[str, str]:
    """Returns the split of each image id that a dataset YAML assigns.

    Args:
      split_paths: the directories and list files that the YAML file gives for each split.
      files: the non-image files of the source.
      images: the images of the source.
      errors: receives the errors and notes.
    """
    split_by_id: dict[str, str] = {}
    visited_paths = set()
    text_files = [file for file in files if file.suffix == ".txt"]
    all_ids = list(images.files)
    for split in SPLITS:
        for path in split_paths.get(split, ()):
            if path in visited_paths:  # Ultralytics requires `val`, so one directory is often given twice
                continue
            visited_paths.add(path)
            if path.suffix.lower() == ".txt":
                indices = _find_indices_under(path, [file.path for file in text_files])
                image_ids = list(read_split_lists([(split, text_files[index]) for index in indices], images, errors))
            else:
                indices = _find_indices_under(path, [file.path for file in images.files.values()])
                image_ids = [all_ids[index] for index in indices]
            if not image_ids:
                errors.notes.append(f"the YAML file assigns {path} to {split}, but that path contains no scan")
            for image_id in image_ids:
                with errors.collect_errors():
                    _assign_split(split_by_id, image_id, split)
    return split_by_id


def _find_indices_under(root: PurePosixPath, paths: Sequence[PurePosixPath]) -> list[int]:
    """Returns the indices of the `paths` that equal `root` or are below it.

    If there are none, a split may be spelled differently in `root` and in `paths`, such as `valid` and `val`.
    """
    return _match_root(root, paths) or _match_root(_normalize_splits(root), list(map(_normalize_splits, paths)))


def _normalize_splits(path: PurePosixPath) -> PurePosixPath:
    """Returns `path` with the canonical name of each split in its components, as `val.txt` for `Valid.txt`."""
    parts = []
    for part in path.parts:
        stem = part.removesuffix(".txt")
        split = parse_split_name(stem)
        # A year distinguishes sets, as in `val2014` and `val2017`.
        parts.append(split + part[len(stem) :] if split and not stem[-1].isdecimal() else part)
    return PurePosixPath(*parts)


def _match_root(root: PurePosixPath, paths: Sequence[PurePosixPath]) -> list[int]:
    """Returns the indices of the `paths` that contain the components of `root`.

    Leading components of `root` are dropped until it matches, since it may be an absolute path on another machine, or
    relative to the YAML file.
    """
    parts = [part for part in root.parts if part not in ("..", "/")]
    if not parts:
        return list(range(len(paths)))
    for start in range(len(parts)):
        if start and not get_identifying_directories(PurePosixPath(*parts[start:], "_")):
            break  # a remainder such as `images` would match every split
        fragment = f"/{'/'.join(parts[start:])}/"
        if indices := [index for index, path in enumerate(paths) if fragment in normalize_scan_id(f"/{path}/")]:
            return indices
    return []


def infer_splits_from_paths(images: ImageIndex) -> dict[str, str]:
    """Returns the split of each image in a directory such as `valid`.

    If there is none, file name prefixes as in `test_07` are used, provided that every image has one and they differ.
    """
    split_by_directory = {}
    split_by_prefix = {}
    for image_id, file in images.files.items():
        if split := next(filter(None, map(parse_split_name, reversed(file.path.parent.parts))), None):
            split_by_directory[image_id] = split
        if split := parse_split_name(re.split(r"[\W_]", file.stem)[0]):
            split_by_prefix[image_id] = split
    if split_by_directory:
        return split_by_directory
    if len(split_by_prefix) == len(images.files) and len(set(split_by_prefix.values())) > 1:
        return split_by_prefix
    return {}


def generate_split(
    records: Sequence[ScanRecord], by_person: bool = True, required_splits: Sequence[str] = SPLITS
) -> dict[str, str]:
    """Generates a deterministic split of about 80 / 10 / 10.

    Scans with the same fingerprint or the same sitting are assigned together.

    Args:
      records: the scans to assign.
      by_person: whether all scans of one subject are also assigned together.
      required_splits: the splits that must not be empty, provided that there are enough scans.

    Returns:
      The split of each record's id.
    """
    subject_keys = {
        record.id: compute_digest(normalize_name(record.name.subject))
        for record in records
        if by_person and record.name.subject
    }
    groups = group_related_scans(records, subject_keys)

    # A group's split depends only on its own subject or pixels, so adding scans later does not reassign it.
    hash_keys = {
        root: min(subject_keys.get(record.id, record.fingerprint) for record in group) for root, group in groups.items()
    }
    roots = sorted(groups, key=lambda root: (hash_keys[root], root))
    group_splits = [_SPLIT_BY_HASH_BUCKET[int(hash_keys[root][-8:], 16) % len(_SPLIT_BY_HASH_BUCKET)] for root in roots]

    if subject_keys:  # with few subjects, hashing may leave little training data
        max_group_count = max(1, len(roots) // 5) if len(roots) > 2 else 0
        for split in ("test", "val"):
            while group_splits.count(split) > max_group_count:
                group_splits[group_splits.index(split)] = "train"
    for split in required_splits:  # with few groups, hashing may leave a split empty
        largest_split = max(SPLITS, key=group_splits.count)
        if split not in group_splits and group_splits.count(largest_split) > 1:
            group_splits[group_splits.index(largest_split)] = split
    return {record.id: split for root, split in zip(roots, group_splits, strict=True) for record in groups[root]}


def group_related_scans(records: Sequence[ScanRecord], key_by_id: Mapping[str, str]) -> dict[str, list[ScanRecord]]:
    """Groups records that share a fingerprint, a sitting or a key, transitively. Keyed by union-find root."""
    parents: dict[str, str] = {}

    def find_root(key: str) -> str:
        while parents.setdefault(key, key) != key:
            parents[key] = parents[parents[key]]
            key = parents[key]
        return key

    for record in records:
        if record.name.sitting:
            parents[find_root(f"sitting {record.name.sitting}")] = find_root(record.fingerprint)
        if record.id in key_by_id:
            parents[find_root(key_by_id[record.id])] = find_root(record.fingerprint)
    groups = defaultdict(list)
    for record in records:
        groups[find_root(record.fingerprint)].append(record)
    return groups


def format_roboflow_leakage_note(split_by_id: Mapping[str, str]) -> str:
    """Returns a warning if Roboflow's augmented copies of a scan are in several splits, otherwise an empty string."""
    splits_by_original_id = defaultdict(set)
    for image_id, split in split_by_id.items():
        original_id = strip_roboflow_suffix(image_id)
        if original_id != image_id:
            splits_by_original_id[original_id].add(split)
    leaked_ids = sorted(original_id for original_id, splits in splits_by_original_id.items() if len(splits) > 1)
    if not leaked_ids:
        return ""
    return (
        f"Roboflow's copies of {len(leaked_ids)} scans are in several splits, such as those of {leaked_ids[0]}, so "
        "the val and test metrics are optimistically biased. Split the scans before augmenting them."
    )


def is_papers_split(records: Sequence[ScanRecord], split_by_id: Mapping[str, str]) -> bool:
    """Returns True if this is the papers' split. It compares fingerprints, so renaming files has no effect."""
    entries = sorted(f"{split_by_id[record.id]} {record.fingerprint}" for record in records if record.id in split_by_id)
    return compute_digest(*entries) == _PAPERS_SPLIT_DIGEST
