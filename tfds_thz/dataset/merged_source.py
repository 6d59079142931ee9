"""Reads several annotated sources as one. Each has its own annotation format, class order and split."""

import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations
from pathlib import Path

from tfds_thz.annotations.formats.coco import CocoIdMap
from tfds_thz.classes import CLASSES, build_label_map, normalize_name
from tfds_thz.dataset.catalog_merge import append_catalog
from tfds_thz.errors import ErrorCollector, InputError
from tfds_thz.files.remote import AnyPath, as_path
from tfds_thz.files.sources import SourcePaths, compute_digest, list_source_paths
from tfds_thz.options import ReadOptions
from tfds_thz.scans.images import compute_fingerprint
from tfds_thz.scans.intensity import LATEST_INTENSITY_RULE, IntensityRule
from tfds_thz.source import AnnotatedSource, Catalog, read_pixels
from tfds_thz.splits.assignment import generate_split
from tfds_thz.splits.people import PEOPLE_FILE


class MergedSource:
    """Several sources behind the methods of `AnnotatedSource`. `append_catalog` defines how they are merged.

    Args:
      paths: the sources, oldest first.
      people: the path of one people table for all of them. Defaults to each source's own `people.csv`.
    """

    def __init__(self, paths: Sequence[str], people: AnyPath | None = None) -> None:
        _check_not_nested(paths)
        self.source = ",".join(paths)
        self._sources = [AnnotatedSource(path, people) for path in paths]
        self._people = people

    def compute_content_digest(self) -> str:
        """Returns a hash of the sources' content and order, independent of their paths."""
        return compute_digest("merged", *(source.compute_content_digest() for source in self._sources))

    def has_colour_scans(self) -> bool:
        """Returns True if any source is in colour."""
        return any(source.has_colour_scans() for source in self._sources)

    def read_class_names(self) -> list[str]:
        """Returns the classes that the first source declares."""
        return self._sources[0].read_class_names()

    def read_coco_id_maps(self) -> list[CocoIdMap]:
        """Returns the COCO ids of the first source. Only its scans are certain to keep their ids in the union."""
        return self._sources[0].read_coco_id_maps()

    def read_used_classes(self) -> set[str | int]:
        """Returns the union of `AnnotatedSource.read_used_classes`."""
        return {class_name for source in self._sources for class_name in source.read_used_classes()}

    def resolve_classes(self, classes: Sequence[str] | None) -> tuple[str, ...]:
        """Returns `classes` if given, else the first source's, followed by those that later ones declare and use."""
        if classes is not None:
            return tuple(classes)
        merged_classes: list[str] = []
        for source in self._sources:
            try:
                declared_names = source.read_class_names()
                used_names = {normalize_name(str(class_name)) for class_name in source.read_used_classes()}
            except InputError as error:
                raise InputError(f"{source.source} cannot be used: {error}") from None
            if merged_classes:
                new_names = used_names - build_label_map(merged_classes).keys()
                # The public classes need no declaration.
                spellings = {normalize_name(name): name for name in (*declared_names, *CLASSES)}
                merged_classes += [name for key, name in spellings.items() if key and key in new_names]
            elif declared_names or not used_names.isdisjoint(map(normalize_name, CLASSES)):
                merged_classes += source.resolve_classes(None)
        return tuple(merged_classes) or CLASSES

    def build_catalog(self, options: ReadOptions) -> Catalog:
        """Reads, validates and merges all sources.

        Raises:
          InputError: lists all errors in all sources.
        """
        classes = self.resolve_classes(options.classes)
        errors = ErrorCollector()
        catalogs = []
        for number, source in enumerate(self._sources, start=1):
            with errors.collect_errors():
                catalog = source.build_catalog(options, default_classes=classes)
                notes = catalog.notes
                if self._people:  # the table's only note is on the rows without a scan, which are another source's
                    notes = [note for note in notes if not note.startswith(f"{as_path(self._people)}:")]
                catalogs.append(replace(catalog, notes=[f"source {number}: {note}" for note in notes]))
        if errors.messages:
            raise InputError("\n".join(errors.messages))
        if self._people:
            _check_unambiguous_stems(catalogs, self._people)

        first = catalogs[0]
        if set(first.split_by_id.values()) == {"train"}:  # the split that `open_dataset` gives this source on its own
            split_by_id = generate_split(first.get_split_records("train"))
            catalogs[0] = replace(first, split_by_id=split_by_id, split_kind="generated")

        # Scans are compared under one intensity rule, so that models of every rule see the same ids and splits.
        has_legacy_rule = options.intensity_rule != LATEST_INTENSITY_RULE
        if has_legacy_rule:
            catalogs = [_recompute_fingerprints(catalog, LATEST_INTENSITY_RULE) for catalog in catalogs]
        merged = catalogs[0]
        for number, catalog in enumerate(catalogs[1:], start=2):
            merged = append_catalog(merged, catalog, number)
        return _recompute_fingerprints(merged, options.intensity_rule) if has_legacy_rule else merged


def open_source(source: SourcePaths, people: AnyPath | None = None) -> AnnotatedSource | MergedSource:
    """Opens the source, or the sources, that `list_source_paths` finds in `source`."""
    paths = list_source_paths(source)
    if not paths:
        raise InputError(f"source must contain at least one path, got {source!r}")
    return AnnotatedSource(paths[0], people) if len(paths) == 1 else MergedSource(paths, people)


def _check_not_nested(paths: Sequence[str]) -> None:
    """Raises `InputError` if a source is a subdirectory of another, which would then include its scans."""
    directories = {path: Path(path).expanduser().resolve() for path in paths if os.path.isdir(os.path.expanduser(path))}
    for inner, outer in permutations(directories, 2):
        if directories[outer] in directories[inner].parents:
            raise InputError(f"the source {inner} is inside the source {outer}. Move it out of that directory.")


def _check_unambiguous_stems(catalogs: Sequence[Catalog], people: AnyPath) -> None:
    """Raises `InputError` if a row of the shared table `people` could refer to different scans in two sources."""
    earlier_stems: set[str] = set()
    earlier_fingerprints: set[str] = set()
    for catalog in catalogs:
        for record in catalog.records:
            stem = catalog.image_files[record.id].stem
            if stem in earlier_stems and record.fingerprint not in earlier_fingerprints:
                raise InputError(
                    f"two sources have different scans named {stem}, which people={people} cannot distinguish. "
                    f"Put a {PEOPLE_FILE} in each source instead."
                )
        earlier_stems.update(file.stem for file in catalog.image_files.values())
        earlier_fingerprints.update(record.fingerprint for record in catalog.records)


def _recompute_fingerprints(catalog: Catalog, rule: IntensityRule) -> Catalog:
    records = [
        replace(record, fingerprint=compute_fingerprint(read_pixels(catalog.image_files[record.id], rule)))
        for record in catalog.records
    ]
    return replace(catalog, records=records)
