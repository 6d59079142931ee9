"""COCO: one JSON file for many images, with boxes as x, y, width and height in pixels."""

import json
import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Annotated, Any, NamedTuple
from urllib.parse import unquote

from pycocotools import mask
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tfds_thz.annotations.coco_export import CocoImage, build_coco_document
from tfds_thz.annotations.image_index import ImageIndex, parse_path, parse_split_name
from tfds_thz.annotations.raw import (
    ExportedScan,
    ImageAnnotations,
    RawAnnotation,
    SourceAnnotations,
    compute_polygon_bounds,
    compute_rotated_box_bounds,
    list_exported_class_names,
)
from tfds_thz.errors import ErrorCollector, InputError
from tfds_thz.files.sources import SourceFile
from tfds_thz.limits import MAX_LIST_BYTES
from tfds_thz.records import Box

NAME = "COCO"
_REQUIRED_KEY_PATTERNS = (re.compile(rb'"images"\s*:\s*\['), re.compile(rb'"annotations"\s*:\s*\['))
_OTHER_TASK_PREFIXES = ("captions_", "image_info_", "labels_", "panoptic_", "person_keypoints_", "stuff_")
_MAX_REPORTED_VALIDATION_ERRORS = 5
_CocoId = int | str


class _CocoModel(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)


class _Image(_CocoModel):
    id: _CocoId
    file_name: str
    height: float | None = None
    width: float | None = None
    split: str | None = None


class _Category(_CocoModel):
    id: _CocoId
    name: str
    supercategory: str | None = None


class _RleMask(_CocoModel):
    size: tuple[int, int]
    counts: list[Annotated[int, Field(ge=0, lt=2**32)]]


class _CvatAttributes(_CocoModel):
    rotation: float = 0
    difficult: bool = False


class _Annotation(_CocoModel):
    image_id: _CocoId
    category_id: _CocoId
    bbox: tuple[float, float, float, float] | tuple[()] | None = None
    segmentation: list[list[float]] | _RleMask | Any = Field(None, union_mode="left_to_right")
    iscrowd: bool | None = False
    attributes: _CvatAttributes | list[Any] | None = None


class _Document(_CocoModel):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation]


class CocoIdMap(NamedTuple):
    """The meaning of the ids in one COCO file. A detector that was trained on the file outputs these ids."""

    file: PurePosixPath
    scans: dict[str, str]
    """Maps each COCO image id, as a string, to a scan id."""
    classes: dict[str, str]
    """Maps each COCO category id, as a string, to a class name."""


def find_annotation_files(files: Sequence[SourceFile], images: ImageIndex) -> list[SourceFile]:
    """Returns the JSON files that have COCO's keys, except those of other tasks next to an `instances_*.json`."""
    coco_files = [file for file in files if file.suffix == ".json" and _has_required_keys(file)]
    if any(file.stem.startswith("instances_") for file in coco_files):
        return [file for file in coco_files if not file.stem.startswith(_OTHER_TASK_PREFIXES)]
    return coco_files


def _has_required_keys(file: SourceFile) -> bool:
    content = file.read(MAX_LIST_BYTES)
    return all(pattern.search(content) for pattern in _REQUIRED_KEY_PATTERNS)


def read_class_names(files: Sequence[SourceFile], images: ImageIndex) -> list[str]:
    """Returns the category names in id order, without unused supercategories such as Roboflow's first category."""
    class_names = []
    for file in find_annotation_files(files, images):
        document = _parse_document(file)
        used_ids = {str(annotation.category_id) for annotation in document.annotations}
        supercategories = {
            category.supercategory for category in document.categories if category.supercategory != category.name
        }
        for category in sorted(document.categories, key=lambda category: (len(str(category.id)), str(category.id))):
            if str(category.id) in used_ids or category.name not in supercategories:
                class_names.append(category.name)
    return class_names


def read_annotations(files: Sequence[SourceFile], images: ImageIndex, errors: ErrorCollector) -> SourceAnnotations:
    """Parses all COCO files. Invalid annotations are added to `errors`.

    Raises:
      InputError: if an entire file is invalid. Continuing would report each of its images as unannotated.
    """
    document_errors = ErrorCollector()
    entries = []
    for file in find_annotation_files(files, images):
        with document_errors.collect_errors():
            entries += _convert_document(file.path, _parse_document(file), errors)
    document_errors.raise_if_errors("the annotations")
    return SourceAnnotations(entries)


def read_id_map(file: SourceFile, images: ImageIndex) -> CocoIdMap:
    """Returns the ids of a COCO file. Images that are not in `images` are omitted."""
    document = _parse_document(file)
    scan_ids = {}
    for image in document.images:
        if scan_id := images.resolve_path(_parse_image_path(image), file.path):
            scan_ids[str(image.id)] = scan_id
    class_names = {str(category.id): category.name for category in document.categories}
    return CocoIdMap(file.path, scan_ids, class_names)


def _parse_image_path(image: _Image) -> PurePosixPath:
    is_url = re.search(r"^/data/|://", image.file_name)
    return parse_path(unquote(image.file_name) if is_url else image.file_name)


def _parse_document(file: SourceFile) -> _Document:
    try:
        return _Document.model_validate(json.loads(file.read(MAX_LIST_BYTES)))
    except ValidationError as error:
        messages = [
            f"{'.'.join(map(str, detail['loc'][:3]))}: {detail['msg']}"
            for detail in error.errors()[:_MAX_REPORTED_VALIDATION_ERRORS]
        ]
        raise InputError(f"{file.path}: not valid COCO (indices are 0-based): {'; '.join(messages)}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file.path}: not well-formed JSON: {error}") from None


def _convert_document(path: PurePosixPath, document: _Document, errors: ErrorCollector) -> list[ImageAnnotations]:
    class_names = {str(category.id): category.name for category in document.categories}
    file_names = {str(image.id): image.file_name for image in document.images}
    if len(file_names) < len(document.images) or len(class_names) < len(document.categories):
        raise InputError(f"{path}: two images, or two categories, have the same id")

    objects_by_image_id: dict[str, list[RawAnnotation]] = {image_id: [] for image_id in file_names}
    for number, annotation in enumerate(document.annotations, start=1):
        image_id = str(annotation.image_id)
        category_id = str(annotation.category_id)
        with errors.collect_errors():
            if image_id not in file_names:
                raise InputError(f"{path}: annotation {number} has image_id {image_id}, which is not in `images`")
            if category_id not in class_names:
                raise InputError(
                    f"{path}: annotation {number} has category_id {category_id}, which is not in `categories`"
                )
            class_name = class_names[category_id]
            location = f"{path}: annotation {number} ({class_name!r} in {file_names[image_id]})"
            objects_by_image_id[image_id].append(_convert_annotation(annotation, class_name, location))

    file_split = next(filter(None, map(parse_split_name, re.split(r"[\W_]+", path.stem))), None)
    return [
        ImageAnnotations(
            annotation_path=path,
            image_path=_parse_image_path(image),
            objects=objects_by_image_id[str(image.id)],
            size_hw=(image.height, image.width) if image.height and image.width else None,
            split=parse_split_name(image.split or "") or file_split,
        )
        for image in document.images
    ]


def _convert_annotation(annotation: _Annotation, class_name: str, location: str) -> RawAnnotation:
    box_xyxy = _get_box(annotation, location)
    difficult = bool(annotation.iscrowd)
    if isinstance(annotation.attributes, _CvatAttributes):
        box_xyxy = compute_rotated_box_bounds(box_xyxy, annotation.attributes.rotation)
        if isinstance(annotation.segmentation, _RleMask):  # CVAT sets `iscrowd` on every mask
            difficult = False
        difficult = difficult or annotation.attributes.difficult
    return RawAnnotation(class_name, box_xyxy, location, difficult)


def _get_box(annotation: _Annotation, location: str) -> Box:
    """Returns the annotation's `bbox` as xyxy, or the bounds of its segmentation if `bbox` is absent or all zeros."""
    box_xywh = annotation.bbox
    segmentation = annotation.segmentation
    if not (box_xywh and any(box_xywh)):
        if isinstance(segmentation, _RleMask):
            box_xywh = tuple(mask.toBbox(mask.frPyObjects(segmentation.model_dump(), *segmentation.size)).tolist())
        elif isinstance(segmentation, list) and segmentation and all(map(_is_polygon, segmentation)):
            return compute_polygon_bounds([coordinate for polygon in segmentation for coordinate in polygon])
    if not box_xywh:
        raise InputError(f"{location} needs a bbox or a polygon")
    x, y, width, height = box_xywh
    return x, y, x + width, y + height


def _is_polygon(value: object) -> bool:
    return (
        isinstance(value, list)
        and len(value) >= 4
        and len(value) % 2 == 0
        and all(type(coordinate) is float for coordinate in value)
    )


def get_image_path(scan: ExportedScan) -> PurePosixPath:
    """Returns the path of the scan's image in an exported dataset."""
    return "images" / scan.image_path


def serialize_annotations(scans: Sequence[ExportedScan], classes: Sequence[str]) -> dict[str, bytes]:
    """Returns one JSON file for each split. Image ids are integers that are unique across the files."""
    class_names = list_exported_class_names(scans, classes)
    files = {}
    for split in dict.fromkeys(scan.split for scan in scans):
        images = [
            CocoImage(
                fields={"id": image_id, "file_name": str(scan.image_path)},
                size_hw=scan.record.size_hw,
                objects=scan.list_objects(person_label=len(classes)),
            )
            for image_id, scan in enumerate(scans, start=1)
            if scan.split == split
        ]
        document = build_coco_document(images, class_names)
        for annotation in document["annotations"]:
            annotation["segmentation"] = []  # CVAT requires this field
        files[f"annotations/instances_{split or 'default'}.json"] = json.dumps(document, allow_nan=False).encode()
    return files
