"""Maps the image ids and category ids of a detections file to scans and classes.

Tools number both by different schemes, and a file does not declare which it uses. A scheme is a candidate if it maps
every id in the file. Of several candidates, the one that puts the most boxes on annotated objects is selected.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from tfds_thz.annotations.formats.coco import CocoIdMap
from tfds_thz.annotations.image_index import index_numeric_ids
from tfds_thz.classes import PERSON_LABEL, build_label_map, normalize_name
from tfds_thz.errors import InputError
from tfds_thz.files.output import list_results
from tfds_thz.files.sources import normalize_scan_id
from tfds_thz.records import ScanRecord
from tfds_thz.splits.assignment import ALL_SPLITS
from thz_jax.data.dataset import Dataset
from thz_jax.evaluation.detections_file import ImageId, read_raw_detections
from thz_jax.metrics.detections import Detections, pairwise_iou
from thz_jax.metrics.voc import MATCH_IOU

ImageIdScheme = Literal["names", "coco"]
CategoryIdScheme = Literal["classes", "classes-from-0", "labels", "labels-from-0", "coco"]
_IdField = Literal["image_id", "category_id"]
_ObjectKey = tuple[str, int]
"""A scan id, and the index of an annotation in that scan."""

_MAX_MISMATCH_FRACTION = 0.1
"""If at most this fraction of the objects is matched, the file's format is a likelier cause than its detector."""
_MIN_WIN_RATIO = 2
_MIN_PERSON_HEIGHT_FRACTION = 0.5
"""The minimum height of a box around the person, relative to the scan's."""


class IdSchemes(NamedTuple):
    """The values of `--image-ids` and `--category-ids`. None infers the scheme from the boxes."""

    image_ids: ImageIdScheme | None = None
    category_ids: CategoryIdScheme | None = None


_NATIVE_SCHEMES = IdSchemes(image_ids="names", category_ids="classes")
"""The schemes of the files that this package writes."""
_DESCRIPTION_BY_FLAG = {
    "--image-ids=names": "the scans' file names",
    "--image-ids=coco": "the ids in the source's COCO file",
    "--category-ids=classes": "one-based indices of the evaluated classes",
    "--category-ids=classes-from-0": "zero-based indices of the evaluated classes",
    "--category-ids=labels": "one-based indices of the classes that the annotations list",
    "--category-ids=labels-from-0": "zero-based indices of the classes that the annotations list",
    "--category-ids=coco": "the ids in the source's COCO file",
}


class _IdMapping(NamedTuple):
    scheme: str
    """The value of the flag that selects it."""
    target_by_id: Mapping[Any, Any]
    """The scan id for each image id, or the label for each category id."""


class MappedDetections(NamedTuple):
    by_id: dict[str, Detections]
    """By scan id, for each scan that occurs in the file."""
    notes: list[str]
    """A sentence for each id field that does not use the native scheme."""


def read_detections(
    path: Path, dataset: Dataset, split: str = ALL_SPLITS, id_schemes: IdSchemes | None = None
) -> MappedDetections:
    """Reads a detections file, and maps its ids to the scans and classes of `dataset`.

    Boxes around the person are dropped. If `dataset` is single-class, any other category id is accepted.

    Args:
      path: a COCO result list.
      dataset: the scans that the file refers to.
      split: the split to be evaluated. It matters because COCO image ids may restart in each split.
      id_schemes: the schemes that the user specified. The others are inferred.

    Raises:
      InputError: if no scheme maps all ids, or two schemes fit the annotations about equally well.
    """
    raw_detections = read_raw_detections(path)
    if id_schemes is None or not any(id_schemes):
        id_schemes = _NATIVE_SCHEMES if path.name in list_results(path.parent) else IdSchemes()
    coco_id_maps = dataset.source.read_coco_id_maps() if dataset.source and id_schemes != _NATIVE_SCHEMES else []
    record_by_id = {record.id: record for records in dataset.reader.records.values() for record in records}

    def match_objects(scan_id_by_image_id: Mapping[ImageId, str]) -> Iterator[tuple[ScanRecord, int, int]]:
        """Yields the record, the annotation index and the box's category id of each object that a top box matches."""
        for image_id, detections in raw_detections.items():
            if record := record_by_id.get(scan_id_by_image_id[image_id]):
                for index, category_id in _match_top_detections(record, detections):
                    yield record, index, category_id

    def find_localized_objects(scan_id_by_image_id: Mapping[ImageId, str]) -> set[_ObjectKey]:
        return {(record.id, index) for record, index, _ in match_objects(scan_id_by_image_id)}

    image_mapping = _select_mapping(
        path=path,
        field="image_id",
        used_ids=raw_detections,
        mappings=_generate_image_mappings(
            image_ids=raw_detections,
            scan_ids=dataset.all_ids,
            coco_id_maps=coco_id_maps,
            split_scan_ids={record.id for record in dataset.get_split(split)},
            restrict_to_split=id_schemes.image_ids == "coco",
        ),
        required_scheme=id_schemes.image_ids,
        find_fitted_objects=find_localized_objects,
        hint="an image_id must be the stem of the scan's file name, or its id in the source's COCO file",
    )

    category_ids = {category_id for detections in raw_detections.values() for category_id in detections.labels.tolist()}
    is_single_class = dataset.settings.single_class
    category_mappings = _generate_category_mappings(dataset, coco_id_maps, prefer_coco=image_mapping.scheme == "coco")
    notes = []
    if is_single_class:
        scans = [
            (record, detections)
            for image_id, detections in raw_detections.items()
            if (record := record_by_id.get(image_mapping.target_by_id[image_id]))
        ]
        person_ids = category_ids & _find_person_category_ids(category_mappings, id_schemes.category_ids, scans)
        category_mapping = _IdMapping(
            "classes", dict.fromkeys(category_ids, 0) | dict.fromkeys(person_ids, PERSON_LABEL)
        )
        if person_ids:
            notes.append(
                f"The boxes with category_id {_format_truncated_list(person_ids)} outline the person, and are ignored."
            )
    else:
        matches = list(match_objects(image_mapping.target_by_id))

        def find_classified_objects(label_by_category_id: Mapping[int, int]) -> set[_ObjectKey]:
            return {
                (record.id, index)
                for record, index, category_id in matches
                if label_by_category_id[category_id] == record.labels[index]
            }

        category_mapping = _select_mapping(
            path=path,
            field="category_id",
            used_ids=category_ids,
            mappings=category_mappings,
            required_scheme=id_schemes.category_ids,
            find_fitted_objects=find_classified_objects,
            hint=f"they run from 1 to {len(dataset.settings.classes)}, and --classes=A,B sets their order",
        )

    detections_by_id = _apply_mappings(raw_detections, image_mapping, category_mapping)
    if is_single_class and len(category_ids) > 1:
        detections_by_id = {scan_id: detections.merge_classes() for scan_id, detections in detections_by_id.items()}

    if image_mapping.scheme != _NATIVE_SCHEMES.image_ids:
        notes.append(f"The file's image_ids were read as {_describe_mapping('image_id', image_mapping)}.")
    if category_mapping.scheme != _NATIVE_SCHEMES.category_ids:
        notes.append(f"The file's category_ids were read as {_describe_mapping('category_id', category_mapping)}.")
    return MappedDetections(detections_by_id, notes)


def diagnose_id_mismatch(records: Sequence[ScanRecord], detections: Sequence[Detections]) -> str:
    """Returns a warning if the metrics will be near zero, and otherwise "".

    Such metrics are more often caused by a file's ids or box format than by its detector.
    """
    object_count = sum(len(record.labels) for record in records)
    has_correct_class = [
        record.labels[index] == label
        for record, scan_detections in zip(records, detections, strict=True)
        for index, label in _match_top_detections(record, scan_detections)
    ]
    matched_count = len(has_correct_class)
    correct_count = sum(has_correct_class)
    if object_count and matched_count <= _MAX_MISMATCH_FRACTION * object_count:
        return (
            f"The file's top-scoring boxes match only {matched_count} of the {object_count} annotated objects. Unless "
            "the detector is that inaccurate, they belong to other scans, or are not [x, y, width, height] in the "
            "scans' own pixels."
        )
    if matched_count and correct_count <= _MAX_MISMATCH_FRACTION * matched_count:
        return (
            f"The file's top-scoring boxes match {matched_count} annotated objects, but only {correct_count} have "
            "their class. Its category_ids probably index another class list: --classes sets the order, and "
            "--single-class ignores the classes."
        )
    return ""


def _apply_mappings(
    raw_detections: Mapping[ImageId, Detections], image_mapping: _IdMapping, category_mapping: _IdMapping
) -> dict[str, Detections]:
    """Returns the detections by scan id, with labels in place of category ids and without the person's boxes."""
    chunks_by_id = defaultdict(list)  # a file may refer to one scan by two ids, such as 5 and "0005"
    for image_id, detections in raw_detections.items():
        labels = np.array([category_mapping.target_by_id[category_id] for category_id in detections.labels.tolist()])
        scan_id = image_mapping.target_by_id[image_id]
        chunks_by_id[scan_id].append(replace(detections, labels=labels).take(labels != PERSON_LABEL))
    return {
        scan_id: Detections.from_unsorted(
            boxes_xyxy=np.concatenate([chunk.boxes_xyxy for chunk in chunks]),
            scores=np.concatenate([chunk.scores for chunk in chunks]),
            labels=np.concatenate([chunk.labels for chunk in chunks]),
        )
        for scan_id, chunks in chunks_by_id.items()
    }


def _generate_image_mappings(
    image_ids: Collection[ImageId],
    scan_ids: Collection[str],
    coco_id_maps: Sequence[CocoIdMap],
    split_scan_ids: set[str],
    restrict_to_split: bool,
) -> Iterator[_IdMapping]:
    """Yields the mappings from `image_ids` to `scan_ids`, most preferred first. They may be incomplete."""
    scan_id_by_number = index_numeric_ids(scan_ids)  # Ultralytics writes 5 for 0005.png
    scan_id_by_name = {}
    for image_id in image_ids:
        if isinstance(image_id, int):
            scan_id = scan_id_by_number.get(image_id, str(image_id))
        else:
            scan_id = normalize_scan_id(image_id)
        if scan_id in scan_ids:
            scan_id_by_name[image_id] = scan_id
    yield _IdMapping("names", scan_id_by_name)

    merged_table = {coco_id: scan_id for id_map in coco_id_maps for coco_id, scan_id in id_map.scans.items()}
    if all(id_map.scans.items() <= merged_table.items() for id_map in coco_id_maps):
        tables = [merged_table]
    else:
        # The COCO files reuse ids. The other splits' tables are included to detect a file that is for another split.
        def is_other_split(table: Mapping[str, str]) -> bool:
            return split_scan_ids.isdisjoint(table.values())

        tables = sorted((id_map.scans for id_map in coco_id_maps), key=is_other_split)
        if restrict_to_split:
            tables = [table for table in tables if not is_other_split(table)]
    for table in tables:
        yield _IdMapping("coco", {image_id: table[str(image_id)] for image_id in image_ids if str(image_id) in table})


def _generate_category_mappings(
    dataset: Dataset, coco_id_maps: Sequence[CocoIdMap], prefer_coco: bool
) -> Iterator[_IdMapping]:
    """Yields the mappings from category ids to labels, most preferred first. They may be incomplete."""
    classes = dataset.settings.classes
    label_by_name = build_label_map(classes)
    source_classes = dataset.source.read_class_names() if dataset.source else []
    index_schemes = [
        ("classes", dict(enumerate(classes, start=1))),
        ("labels", dict(enumerate(source_classes, start=1))),
        ("classes-from-0", dict(enumerate(classes))),
        ("labels-from-0", dict(enumerate(source_classes))),
    ]
    coco_schemes = [
        ("coco", {int(coco_id): name for coco_id, name in id_map.classes.items() if coco_id.isdecimal()})
        for id_map in coco_id_maps
    ]
    schemes = coco_schemes + index_schemes if prefer_coco else index_schemes + coco_schemes
    for scheme, name_by_id in schemes:
        label_by_id = {
            category_id: label_by_name[normalize_name(name)]
            for category_id, name in name_by_id.items()
            if normalize_name(name) in label_by_name
        }
        yield _IdMapping(scheme, label_by_id)


def _find_person_category_ids(
    mappings: Iterable[_IdMapping], required_scheme: str | None, scans: Sequence[tuple[ScanRecord, Detections]]
) -> set[int]:
    """Returns the category ids of the person's boxes, in a file whose classes may be unrelated to the source's.

    Args:
      mappings: the candidate mappings from category ids to labels.
      required_scheme: if set, that scheme decides. Otherwise an id that any scheme maps to the person counts only if
        most of its boxes are as tall as a person, since it may denote an object in the file's own class list.
      scans: each scan with its detections, whose labels are category ids.
    """

    def has_tall_boxes(category_id: int) -> bool:
        is_tall = [
            bottom - top >= _MIN_PERSON_HEIGHT_FRACTION * record.size_hw[0]
            for record, detections in scans
            for _, top, _, bottom in detections.boxes_xyxy[detections.labels == category_id].tolist()
        ]
        return sum(is_tall) > len(is_tall) / 2

    candidate_ids = {
        category_id
        for mapping in mappings
        for category_id, label in mapping.target_by_id.items()
        if label == PERSON_LABEL and required_scheme in (None, mapping.scheme)
    }
    return candidate_ids if required_scheme else set(filter(has_tall_boxes, candidate_ids))


def _select_mapping(
    *,
    path: Path,
    field: _IdField,
    used_ids: Collection[Any],
    mappings: Iterable[_IdMapping],
    required_scheme: str | None,
    find_fitted_objects: Callable[[Mapping[Any, Any]], set[_ObjectKey]],
    hint: str,
) -> _IdMapping:
    """Returns the complete mapping that fits the most annotated objects. Ties go to the first.

    Args:
      path: the detections file, for error messages.
      field: the field whose ids are mapped.
      used_ids: the values of `field` in the file.
      mappings: the candidates, most preferred first.
      required_scheme: if set, only the mappings of this scheme are considered.
      find_fitted_objects: returns the objects that the boxes agree with under a mapping's `target_by_id`.
      hint: appended to the error for unknown ids.

    Raises:
      InputError: if no mapping is complete, or the best one does not clearly beat every other.
    """
    allowed_mappings = [mapping for mapping in mappings if required_scheme in (None, mapping.scheme)]
    unmapped_ids = [[key for key in used_ids if key not in mapping.target_by_id] for mapping in allowed_mappings]
    complete_mappings = [mapping for mapping, keys in zip(allowed_mappings, unmapped_ids, strict=True) if not keys]
    if not complete_mappings:
        fewest_unmapped_ids = min(unmapped_ids, key=len, default=list(used_ids))
        unknown_ids = _format_truncated_list(fewest_unmapped_ids)
        condition = f" under {_format_flag(field, required_scheme)}" if required_scheme else ""
        target = "scan" if field == "image_id" else "class"
        raise InputError(f"{path} cannot be used: no {target} has the {field} {unknown_ids}{condition}; {hint}")

    fits = [(mapping, find_fitted_objects(mapping.target_by_id)) for mapping in complete_mappings]
    best_mapping, best_objects = max(fits, key=lambda fit: len(fit[1]))
    for other_mapping, other_objects in fits:
        # Objects that both mappings fit do not discriminate between them.
        win_count = len(best_objects - other_objects)
        loss_count = len(other_objects - best_objects)
        if loss_count and win_count <= _MIN_WIN_RATIO * loss_count:
            if other_mapping.scheme == best_mapping.scheme:
                remedy = "Two COCO files reuse the same ids: pass --image-ids=coco, and the --split of one of them."
            else:
                remedy = "Pass the flag that applies."
            raise InputError(
                f"{path}: its {field}s can be read as {_describe_mapping(field, best_mapping)}, which fits "
                f"{len(best_objects)} annotated objects, or as {_describe_mapping(field, other_mapping)}, which fits "
                f"{len(other_objects)}. {remedy}"
            )

    # An equivalent native mapping is preferred, because it needs no note.
    native_mapping = next((mapping for mapping in complete_mappings if mapping.scheme in _NATIVE_SCHEMES), best_mapping)
    is_equivalent = all(native_mapping.target_by_id[key] == best_mapping.target_by_id[key] for key in used_ids)
    return native_mapping if is_equivalent else best_mapping


def _match_top_detections(record: ScanRecord, detections: Detections) -> list[tuple[int, int]]:
    """Returns (annotation index, the box's label) for each object that one of the scan's top boxes matches.

    Among hundreds of boxes one would match by chance, so only the top N + 1 are used for N objects. The extra box may
    be the person's.
    """
    top_detections = detections.take(slice(len(record.labels) + 1))
    is_match = pairwise_iou(record.boxes_xyxy, top_detections.boxes_xyxy) >= MATCH_IOU
    return [(index, int(top_detections.labels[row.argmax()])) for index, row in enumerate(is_match) if row.any()]


def _format_flag(field: _IdField, scheme: str) -> str:
    return f"--{field.replace('_', '-')}s={scheme}"


def _describe_mapping(field: _IdField, mapping: _IdMapping) -> str:
    flag = _format_flag(field, mapping.scheme)
    return f"{_DESCRIPTION_BY_FLAG[flag]} ({flag})"


def _format_truncated_list(values: Iterable[object], max_items: int = 10) -> str:
    items = sorted(repr(value) for value in values)
    suffix = f" and {len(items) - max_items} more" if len(items) > max_items else ""
    return ", ".join(items[:max_items]) + suffix
