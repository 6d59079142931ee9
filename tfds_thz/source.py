"""Discovers, matches and validates the files of an annotated source."""

import contextlib
import dataclasses
import functools
import hashlib
import logging
import math
import os
import posixpath
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from tfds_thz import synthetic
from tfds_thz.annotations.formats import FORMATS, AnnotationFormat, coco, voc
from tfds_thz.annotations.image_index import ImageIndex
from tfds_thz.annotations.matching import check_unannotated_images, match_annotations, report_orphans
from tfds_thz.annotations.normalization import AnnotationNormalizer
from tfds_thz.annotations.raw import ImageAnnotations, SourceAnnotations
from tfds_thz.annotations.scan_selection import find_auxiliary_files, select_scan_candidates
from tfds_thz.classes import CLASSES, PERSON_LABEL, build_label_map, normalize_name
from tfds_thz.errors import ErrorCollector, InputError
from tfds_thz.files.remote import as_path
from tfds_thz.files.sources import SourceFile, compute_digest, is_sidecar_file, list_source_files
from tfds_thz.files.threads import thread_map
from tfds_thz.limits import MAX_IMAGE_BYTES
from tfds_thz.logs import get_logger
from tfds_thz.migrations.prepared_datasets import CARRIER_COLUMN_KEY_PART, compute_legacy_cache_key
from tfds_thz.migrations.split_rules import SPLIT_KEY_INTENSITY_RULE, get_split_rule_features, select_split_keys
from tfds_thz.names import ScanName, parse_name
from tfds_thz.options import ReadOptions, SplitRule
from tfds_thz.records import AnnotatedObject, ScanRecord, propagate_session_boxes
from tfds_thz.scans.arrays import ARRAY_SUFFIXES
from tfds_thz.scans.images import (
    IMAGE_SUFFIXES,
    compute_fingerprint,
    decode_image_bytes,
    decode_scan,
    decode_with_raw_values,
    is_image,
)
from tfds_thz.scans.intensity import LATEST_INTENSITY_RULE, IntensityRule, normalize_intensity
from tfds_thz.splits import assignment
from tfds_thz.splits.naming import resolve_scan_names
from tfds_thz.splits.people import PEOPLE_FILE, has_carrier_flags

logger = get_logger(__name__)

SYNTHETIC_SOURCE = "synthetic"
_MAX_NOTES = 20
_MAX_COLOUR_SAMPLE_SIZE = 40


@dataclass(frozen=True)
class Catalog:
    """The contents of a source that has passed validation."""

    classes: tuple[str, ...]
    records: list[ScanRecord]
    """Sorted by id."""
    image_files: dict[str, SourceFile]
    annotation_paths: frozenset[PurePosixPath]
    plain_png_ids: frozenset[str]
    """The scans whose files can be stored without re-encoding."""
    split_by_id: dict[str, str]
    """Omits the scans that are in no split."""
    split_kind: str
    """A key of `assignment.SPLIT_NOTES`."""
    notes: list[str]
    """Messages on what was corrected, assumed or ignored."""

    def get_split_records(self, split: str | None) -> list[ScanRecord]:
        """Returns the records of `split`, or those that are in no split if it is None."""
        return [record for record in self.records if self.split_by_id.get(record.id) == split]


class _ImageInfo(NamedTuple):
    """The properties of a decoded image. The defaults describe an unreadable one."""

    size_hw: tuple[int, int] | None = None
    fingerprint: str = ""
    legacy_fingerprint: str = ""
    """The fingerprint under `SPLIT_KEY_INTENSITY_RULE`. Empty if it was not requested or that rule rejects the scan."""
    orientation: int = 1
    is_plain_png: bool = False


class AnnotatedSource:
    """Scans with Pascal VOC, COCO or YOLO annotations. The constructor finds the files; `build_catalog` reads them.

    Args:
      source: a directory, a zip file or "synthetic".
      people: the path of a people table. Defaults to the source's `people.csv`, if it has one.
    """

    def __init__(self, source: str | os.PathLike[str], people: str | os.PathLike[str] | None = None) -> None:
        self.source = os.fspath(source)
        if source == SYNTHETIC_SOURCE:
            files = [SourceFile.from_bytes(path, content) for path, content in synthetic.generate_voc_files().items()]
        else:
            files = list_source_files(source)
        self._non_image_files = [file for file in files if not is_image(file.path)]
        self._image_files = select_scan_candidates(files)
        self._images = ImageIndex(self._image_files)
        self._auxiliary_files = self._find_auxiliary_files()
        if self._auxiliary_files:
            auxiliary_files = set(self._auxiliary_files)
            self._image_files = [file for file in self._image_files if file not in auxiliary_files]
            self._images = ImageIndex(self._image_files)
        if not self._image_files:
            details = f": {self._format_auxiliary_note()}" if self._auxiliary_files else ""
            raise InputError(f"the source {self.source} holds no image{details}")
        self._people_table = _find_people_table(people, self._non_image_files)

    def _find_auxiliary_files(self) -> list[SourceFile]:
        """Returns the array files that are not scans. If there are array files, this parses the annotations."""
        if not self.has_scan_with_suffix(ARRAY_SUFFIXES):
            return []
        errors = ErrorCollector()  # `build_catalog` finds and reports them again
        annotations = self._format.read_annotations(self._non_image_files, self._images, errors)
        annotations_by_id, _ = match_annotations(annotations, self._images, errors)
        annotated_files = {self._images.files[image_id] for image_id in annotations_by_id}
        return find_auxiliary_files(self._image_files, annotated_files)

    def _format_auxiliary_note(self) -> str:
        first_file, *other_files = self._auxiliary_files
        if other_files:
            return f"{first_file.path} and {len(other_files)} more array files are not scans, and are ignored"
        return f"the array file {first_file.path} is not a scan, and is ignored"

    def has_scan_with_suffix(self, suffixes: Collection[str]) -> bool:
        """Returns True if the file of any scan has one of the lower-case `suffixes`."""
        return any(file.suffix in suffixes for file in self._image_files)

    @functools.cached_property
    def _annotation_files(self) -> dict[AnnotationFormat, list[SourceFile]]:
        """The annotation files of each format that is present, in the order of `FORMATS`."""
        files_by_format = {}
        for annotation_format in FORMATS.values():
            if files := annotation_format.find_annotation_files(self._non_image_files, self._images):
                files_by_format[annotation_format] = files
        voc_files = files_by_format.get(voc, ())
        if len(files_by_format) > 1 and not any(self._images.find_candidates(file.path) for file in voc_files):
            files_by_format.pop(voc, None)  # XML files that are unrelated to the images
        return files_by_format

    @property
    def _format(self) -> AnnotationFormat:
        """The format that is read."""
        return next(iter(self._annotation_files), voc)

    @functools.cached_property
    def _split_lists(self) -> list[SourceFile]:
        annotation_files = set(self._annotation_files.get(self._format, ()))
        return assignment.find_split_lists([file for file in self._non_image_files if file not in annotation_files])

    @functools.cached_property
    def _file_hashes(self) -> dict[SourceFile, str]:
        """The SHA-256 of each file that can affect the catalog."""
        parsed_files = {*self._split_lists, *(file for files in self._annotation_files.values() for file in files)}
        sidecar_files = [
            file
            for file in self._non_image_files
            if file in parsed_files or (is_sidecar_file(file.path) and ".." not in file.path.parts)
        ]
        files = self._image_files + sidecar_files
        return dict(zip(files, thread_map(_hash_file, files), strict=True))

    def compute_content_digest(self) -> str:
        """Returns a hash of the relative path and content of each relevant file, independent of the root directory."""
        common_root = posixpath.commonpath([str(file.path.parent).lstrip("/") for file in self._file_hashes])
        key_parts = sorted(
            f"{str(file.path)[len(common_root) :].lstrip('/')} {sha256}" for file, sha256 in self._file_hashes.items()
        )
        if self._people_table:
            key_parts += self._people_table.read_lines()
            if has_carrier_flags(self._people_table):
                key_parts.append(CARRIER_COLUMN_KEY_PART)
        return compute_digest(*key_parts)

    def compute_legacy_digest(self) -> str:
        """Returns the hash that earlier releases used in place of `compute_content_digest`."""
        files = [file for file in self._image_files if file.suffix in IMAGE_SUFFIXES]
        files += voc.find_annotation_files(self._non_image_files, self._images)
        files += self._split_lists
        return compute_legacy_cache_key((file.path, self._file_hashes[file]) for file in files)

    def has_colour_scans(self) -> bool:
        """Returns True if at least 10% of a sample of the scans is in colour. A prepared dataset is greyscale."""
        files = sorted(self._image_files, key=lambda file: file.path)
        sample = files[:: math.ceil(len(files) / _MAX_COLOUR_SAMPLE_SIZE)]
        colour_count = 0
        for file in sample:
            with contextlib.suppress(InputError):  # reported by `build_catalog`
                if decode_image_bytes(file.read(MAX_IMAGE_BYTES), str(file.path), LATEST_INTENSITY_RULE).in_colour:
                    colour_count += 1
        return colour_count >= len(sample) / 10

    def read_class_names(self) -> list[str]:
        """Returns the distinct classes that the annotations declare, in order. Empty if they declare none."""
        class_names = self._format.read_class_names(self._non_image_files, self._images)
        return list({normalize_name(name): name.strip() for name in class_names}.values())

    def read_used_classes(self) -> set[str | int]:
        """Returns the class name of every annotation, or its class index if the source does not name it."""
        annotations = self._format.read_annotations(self._non_image_files, self._images, ErrorCollector())
        return {annotation.class_name for entry in annotations.images for annotation in entry.objects}

    def read_coco_id_maps(self) -> list[coco.CocoIdMap]:
        """Returns the ids of each valid COCO file, even if the annotations are read from another format."""
        id_maps = []
        for file in self._annotation_files.get(coco, ()):
            with contextlib.suppress(InputError):  # reported by `build_catalog` if COCO is the format that is read
                id_maps.append(coco.read_id_map(file, self._images))
        return id_maps

    def resolve_classes(self, classes: Sequence[str] | None) -> tuple[str, ...]:
        """Returns `classes` if given, else the public dataset's, unless the annotations declare and use others."""
        if classes is not None:
            return tuple(classes)
        public_labels = build_label_map(CLASSES)
        declared_names = {normalize_name(name): name for name in self.read_class_names()}
        if declared_names.keys() <= public_labels.keys():
            return CLASSES
        used_names = {normalize_name(str(class_name)) for class_name in self.read_used_classes()}
        if used_names <= public_labels.keys() and any(public_labels[name] != PERSON_LABEL for name in used_names):
            return CLASSES
        return tuple(name for key, name in declared_names.items() if key and public_labels.get(key) != PERSON_LABEL)

    def build_catalog(self, options: ReadOptions, default_classes: Sequence[str] | None = None) -> Catalog:
        """Reads and validates all files, decoding each image once.

        Args:
          options: how the source is read.
          default_classes: used in place of the source's own classes if `options.classes` is None.

        Raises:
          InputError: lists all errors in the source.
        """
        errors = ErrorCollector()
        if self._auxiliary_files:
            errors.notes.append(self._format_auxiliary_note())
        self._images.check_unique_ids(errors)
        classes = self.resolve_classes(options.classes or default_classes)
        annotations = self._read_annotations(errors)
        annotations_by_id, orphans = match_annotations(annotations, self._images, errors)
        orphan_paths = {entry.annotation_path for entry in orphans}
        orphan_paths -= {entry.annotation_path for entry in annotations_by_id.values()}
        check_unannotated_images(
            annotations=annotations,
            annotations_by_id=annotations_by_id,
            images=self._images,
            unused_files=self._list_unused_files(orphan_paths),
            unannotated_is_clean=options.unannotated_is_clean,
            errors=errors,
        )
        names = resolve_scan_names(self._images, self._people_table, options.split_rule, errors)

        # The split is read before decoding, since only a generated one needs legacy fingerprints. Its errors are
        # listed after those of the images and annotations.
        split_errors = ErrorCollector()
        explicit_split = self._read_explicit_split(annotations, annotations_by_id, options.split_rule, split_errors)
        image_infos = self._inspect_images(options.intensity_rule, errors, with_legacy_fingerprints=not explicit_split)

        normalizer = AnnotationNormalizer(
            classes,
            has_explicit_classes=options.classes is not None,
            resized_labels=options.resized_labels,
            errors=errors,
        )
        records = []
        for image_id, info in image_infos.items():
            objects = []
            if image_id in annotations_by_id:
                objects = normalizer.normalize_annotations(annotations_by_id[image_id], info.size_hw, info.orientation)
            records.append(_build_record(image_id, info, objects, names[image_id]))
        normalizer.report_aggregate_errors()
        records = propagate_session_boxes(records)

        errors.messages += split_errors.messages
        errors.notes += split_errors.notes
        report_orphans(orphans, len(annotations_by_id), errors)
        errors.raise_if_errors(self.source)

        if explicit_split:
            split_by_id, split_kind = explicit_split
        else:
            split_by_id = _generate_split(records, image_infos, options.split_rule)
            split_kind = "generated"
        if assignment.is_papers_split(records, split_by_id):
            split_kind = "papers"
        return Catalog(
            classes=classes,
            records=records,
            image_files=self._images.files,
            annotation_paths=frozenset(entry.annotation_path for entry in annotations.images),
            plain_png_ids=frozenset(image_id for image_id, info in image_infos.items() if info.is_plain_png),
            split_by_id=split_by_id,
            split_kind=split_kind,
            notes=_truncate_notes(errors.notes),
        )

    def _read_annotations(self, errors: ErrorCollector) -> SourceAnnotations:
        annotations = self._format.read_annotations(self._non_image_files, self._images, errors)
        if ignored_formats := [other.NAME for other in self._annotation_files if other is not self._format]:
            ignored_names = " and ".join(ignored_formats)
            errors.notes.append(f"the {self._format.NAME} annotations are read; those in {ignored_names} are ignored")
        return annotations

    def _list_unused_files(self, orphan_paths: Collection[PurePosixPath]) -> list[SourceFile]:
        """Returns the non-image files that annotate no scan, including `orphan_paths`, which may be misnamed."""
        parsed_files = {*self._annotation_files.get(self._format, ()), *self._split_lists, self._people_table}
        people_table_name = self._people_table.path.name if self._people_table else None
        return [
            file
            for file in self._non_image_files
            if (file not in parsed_files or file.path in orphan_paths) and file.path.name != people_table_name
        ]

    def _inspect_images(
        self, intensity_rule: IntensityRule, errors: ErrorCollector, with_legacy_fingerprints: bool
    ) -> dict[str, _ImageInfo]:
        """Decodes all images in threads, and returns their properties in id order."""

        def try_inspect_image(image_id: str) -> _ImageInfo | InputError:
            try:
                return _inspect_image(self._images.files[image_id], intensity_rule, with_legacy_fingerprints)
            except InputError as error:
                return error

        image_ids = sorted(self._images.files)
        results = tqdm(
            thread_map(try_inspect_image, image_ids),
            desc="checking scans",
            total=len(image_ids),
            unit="scan",
            disable=None if logger.isEnabledFor(logging.INFO) else True,  # None shows the bar only on a terminal
            leave=False,
        )
        image_infos = {}
        for image_id, result in zip(image_ids, results, strict=True):
            if isinstance(result, InputError):
                errors.add_error(str(result))
                image_infos[image_id] = _ImageInfo()
            else:
                image_infos[image_id] = result
        return image_infos

    def _read_explicit_split(
        self,
        annotations: SourceAnnotations,
        annotations_by_id: Mapping[str, ImageAnnotations],
        split_rule: SplitRule,
        errors: ErrorCollector,
    ) -> tuple[dict[str, str], str] | None:
        """Returns the split of each id and the split kind, or None if the source defines no split.

        The order of precedence is: a YAML file, list files, the annotation files, the image paths.
        """
        split_by_id = assignment.read_yaml_splits(annotations.split_paths, self._non_image_files, self._images, errors)
        if split_by_id:
            return split_by_id, "layout"
        if self._split_lists:
            split_lists = [(assignment.SPLIT_BY_LIST_STEM[file.stem.lower()], file) for file in self._split_lists]
            return assignment.read_split_lists(split_lists, self._images, errors), "lists"
        if not get_split_rule_features(split_rule).reads_layout:
            return None
        split_by_id = assignment.infer_splits_from_paths(self._images)
        split_by_id |= {image_id: entry.split for image_id, entry in annotations_by_id.items() if entry.split}
        return (split_by_id, "layout") if split_by_id else None


def read_pixels(file: SourceFile, rule: IntensityRule = LATEST_INTENSITY_RULE) -> np.ndarray:
    """Reads and decodes a scan file to uint8 [H, W] pixels, under the intensity rule `rule`."""
    return decode_scan(file.read(MAX_IMAGE_BYTES), str(file.path), rule)


def _hash_file(file: SourceFile) -> str:
    try:
        return hashlib.sha256(file.read(MAX_IMAGE_BYTES)).hexdigest()
    except InputError:  # reported by `build_catalog`, together with all other errors
        return "unreadable"


def _inspect_image(file: SourceFile, intensity_rule: IntensityRule, with_legacy_fingerprint: bool) -> _ImageInfo:
    decoded, raw_values = decode_with_raw_values(file.read(MAX_IMAGE_BYTES), str(file.path), intensity_rule)
    fingerprint = compute_fingerprint(decoded.pixels)
    legacy_fingerprint = ""
    if with_legacy_fingerprint:
        if intensity_rule == SPLIT_KEY_INTENSITY_RULE or decoded.pixels is raw_values:  # both rules give these pixels
            legacy_fingerprint = fingerprint
        else:
            with contextlib.suppress(InputError):
                legacy_fingerprint = compute_fingerprint(normalize_intensity(raw_values, SPLIT_KEY_INTENSITY_RULE))
    return _ImageInfo(
        size_hw=decoded.pixels.shape,
        fingerprint=fingerprint,
        legacy_fingerprint=legacy_fingerprint,
        orientation=decoded.orientation,
        is_plain_png=decoded.is_plain_png,
    )


def _build_record(
    image_id: str, info: _ImageInfo, annotations: Sequence[AnnotatedObject], name: ScanName
) -> ScanRecord:
    objects = [annotation for annotation in annotations if annotation.label != PERSON_LABEL]
    person_boxes = [annotation.box_xyxy for annotation in annotations if annotation.label == PERSON_LABEL]
    return ScanRecord(
        id=image_id,
        size_hw=info.size_hw or (0, 0),
        fingerprint=info.fingerprint,
        boxes_xyxy=np.array([annotation.box_xyxy for annotation in objects], np.float32).reshape(-1, 4),
        labels=np.array([annotation.label for annotation in objects], np.int64),
        difficult=np.array([annotation.difficult for annotation in objects], bool),
        person_xyxy=np.array(person_boxes[0], np.float32) if person_boxes else None,
        explicit_name=None if name == parse_name(image_id) else name,
    )


def _generate_split(
    records: Sequence[ScanRecord], image_infos: Mapping[str, _ImageInfo], split_rule: SplitRule
) -> dict[str, str]:
    """Generates a split from the legacy fingerprints, so that it does not depend on the intensity rule."""
    split_keys = select_split_keys(
        fingerprints=[record.fingerprint for record in records],
        legacy_fingerprints=[image_infos[record.id].legacy_fingerprint for record in records],
    )
    keyed_records = [
        dataclasses.replace(record, fingerprint=split_key)
        for record, split_key in zip(records, split_keys, strict=True)
    ]
    return assignment.generate_split(keyed_records, by_person=get_split_rule_features(split_rule).groups_by_person)


def _truncate_notes(notes: Sequence[str]) -> list[str]:
    if len(notes) > _MAX_NOTES:
        return [*notes[:_MAX_NOTES], f"and {len(notes) - _MAX_NOTES} more notes"]
    return list(notes)


def _find_people_table(explicit_path: str | os.PathLike[str] | None, files: Sequence[SourceFile]) -> SourceFile | None:
    if explicit_path:
        path = as_path(explicit_path)
        if not path.is_file():
            raise InputError(f"the people table {path} does not exist")
        return SourceFile.from_path(path, path)
    tables = [file for file in files if file.path.name.lower() == PEOPLE_FILE]
    if len(tables) > 1:
        raise InputError(f"{tables[0].path} and {tables[1].path} are both people tables; merge them into one")
    return tables[0] if tables else None
