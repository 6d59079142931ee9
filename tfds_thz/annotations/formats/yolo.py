"""YOLO: one text file for each image. Each line has a class index and a box or polygon in relative coordinates."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

import yaml

from tfds_thz.annotations.image_index import ImageIndex, parse_path, parse_split_name
from tfds_thz.annotations.raw import (
    ExportedScan,
    ImageAnnotations,
    RawAnnotation,
    SourceAnnotations,
    compute_polygon_bounds,
    list_exported_class_names,
)
from tfds_thz.errors import ErrorCollector, InputError
from tfds_thz.files.csv_io import escape_control_characters
from tfds_thz.files.sources import SourceFile
from tfds_thz.limits import MAX_ANNOTATION_BYTES

NAME = "YOLO"
_ANNOTATION_LINE_PATTERN = re.compile(rb"(\xef\xbb\xbf)?\s*\d+(\.0*)?([ \t]+[-+.\deE]+){4}")
_YAML_NAMES_KEY_PATTERN = re.compile(r"""(?m)(^|[\r{,])\s*["']?names["']?\s*:""")
_MAX_RELATIVE_COORDINATE = 2
"""A larger value indicates pixel coordinates."""
_MAX_QUOTED_LINE_LENGTH = 60


def find_annotation_files(files: Sequence[SourceFile], images: ImageIndex) -> list[SourceFile]:
    """Returns the text files that start with a YOLO annotation line or are named after an image."""
    text_files = [file for file in files if file.suffix == ".txt" and not _is_class_list(file)]
    paths_with_annotations = {
        file.path
        for file in text_files
        if file.size_bytes <= MAX_ANNOTATION_BYTES and _ANNOTATION_LINE_PATTERN.match(file.read(MAX_ANNOTATION_BYTES))
    }
    has_yolo_layout = any(file.path.parent.name == "labels" or not file.size_bytes for file in text_files)
    if not paths_with_annotations and not has_yolo_layout:
        return []
    return [
        file
        for file in text_files
        if file.path in paths_with_annotations or (images.find_candidates(file.path) and not _is_split_list(file))
    ]


def _is_class_list(file: SourceFile) -> bool:
    return file.path.name.lower() == "classes.txt" or file.suffix in (".names", ".labels")


def _is_split_list(file: SourceFile) -> bool:
    return bool(parse_split_name(file.stem) and file.size_bytes)


def _read_dataset_config(files: Sequence[SourceFile]) -> dict[str, Any]:
    """Returns Ultralytics' dataset YAML, which is identified by its `names` key. Empty if there is none."""
    configs: dict[PurePosixPath, dict[str, Any]] = {}
    for file in files:
        if file.suffix in (".yaml", ".yml") and _YAML_NAMES_KEY_PATTERN.search(file.read_text()):
            content = _parse_yaml(file)
            if isinstance(content, dict) and "names" in content and content not in configs.values():
                configs[file.path] = content
    if len(configs) > 1:
        raise InputError(f"{' and '.join(map(str, configs))} describe the dataset differently; keep one")
    return next(iter(configs.values()), {})


def _parse_yaml(file: SourceFile) -> Any:
    try:
        # BaseLoader keeps every scalar as a string, so that a class named `no` does not become False.
        content = yaml.load(file.read_text(), yaml.BaseLoader)
        expanded_length = _estimate_expanded_length(content, {})
    except yaml.YAMLError as error:
        raise InputError(f"{file.path}: not well-formed YAML: {' '.join(str(error).split())}") from None
    except RecursionError:
        raise InputError(f"{file.path}: is nested too deeply") from None
    if expanded_length > 2 * file.size_bytes + MAX_ANNOTATION_BYTES:
        raise InputError(f"{file.path}: its aliases expand to over {MAX_ANNOTATION_BYTES:,} characters")
    return content


def _estimate_expanded_length(value: Any, cache: dict[int, int]) -> int:
    """Estimates the length of a YAML value with its aliases expanded. A few nested aliases can expand to gigabytes."""
    if not isinstance(value, list | dict):
        return 1 + len(value or "")
    if id(value) not in cache:
        children = [*value, *value.values()] if isinstance(value, dict) else value
        cache[id(value)] = 1 + sum(_estimate_expanded_length(child, cache) for child in children)
    return cache[id(value)]


def _read_class_names_by_index(files: Sequence[SourceFile]) -> dict[int, str]:
    """Returns the class names from the dataset YAML, or else from a class list such as `classes.txt`."""
    names = _read_dataset_config(files).get("names")
    if names and not isinstance(names, str):
        pairs = list(names.items() if isinstance(names, dict) else enumerate(names))
        if not all(str(index).isdecimal() and isinstance(name, str) for index, name in pairs):
            raise InputError("`names` in the YAML file must be a list of names, or map each class index to a name")
        return dict(sorted((int(index), name) for index, name in pairs))
    path_by_class_list = {tuple(file.read_lines()): file.path for file in files if _is_class_list(file)}
    if len(path_by_class_list) > 1:
        raise InputError(f"{' and '.join(map(str, path_by_class_list.values()))} list different classes; keep one list")
    return dict(enumerate(next(iter(path_by_class_list), ())))


def read_class_names(files: Sequence[SourceFile], images: ImageIndex) -> list[str]:
    """Returns the class names in index order."""
    return list(_read_class_names_by_index(files).values())


def read_annotations(files: Sequence[SourceFile], images: ImageIndex, errors: ErrorCollector) -> SourceAnnotations:
    """Parses all YOLO files and the splits of the dataset YAML. Each file's first invalid line is added to `errors`."""
    config = _read_dataset_config(files)
    class_names = _read_class_names_by_index(files)
    has_keypoints = "kpt_shape" in config
    entries = []
    for file in find_annotation_files(files, images):
        objects = []
        with errors.collect_errors():
            for line_number, line in enumerate(file.read_text().splitlines(), start=1):
                if line.strip():
                    objects.append(_parse_line(line, f"{file.path}: line {line_number}", class_names, has_keypoints))
        entries.append(ImageAnnotations(file.path, file.path.with_suffix(""), objects, has_relative_coordinates=True))
    return SourceAnnotations(entries, split_paths=_parse_split_paths(config), omits_clean_images=bool(config))


def _parse_split_paths(config: Mapping[str, Any]) -> dict[str, list[PurePosixPath]]:
    split_paths = {}
    for key, value in config.items():
        split = parse_split_name(key)
        if split and value not in ("", "null", "~"):
            paths = value if isinstance(value, list) else [value]
            split_paths[split] = [parse_path(str(path)) for path in paths]
    return split_paths


def _parse_line(line: str, location: str, class_names: Mapping[int, str], has_keypoints: bool) -> RawAnnotation:
    excerpt = line.strip()[:_MAX_QUOTED_LINE_LENGTH]
    try:
        first_value, *coordinates = map(float, line.split())
    except ValueError:
        first_value = math.nan
        coordinates = []
    has_class_index = first_value.is_integer() and first_value >= 0
    if not has_class_index or len(coordinates) < 4 or not all(map(math.isfinite, coordinates)):
        raise InputError(f"{location} must be a class index and a box or polygon, not {excerpt!r}")

    if has_keypoints:
        coordinates = coordinates[:4]
    elif len(coordinates) % 2:  # the unpaired last value is a score or a track id
        coordinates = coordinates[:-1]
    if max(map(abs, coordinates)) > _MAX_RELATIVE_COORDINATE:
        raise InputError(f"{location} must give fractions of the image's width and height, not {excerpt!r}")
    class_index = int(first_value)
    if class_names and class_index not in class_names:
        raise InputError(
            f"{location} has the class index {first_value:g}, but the highest index with a name is {max(class_names)}"
        )

    if len(coordinates) == 4:
        centre_x, centre_y, width, height = coordinates
        box_xyxy = (centre_x - width / 2, centre_y - height / 2, centre_x + width / 2, centre_y + height / 2)
    else:
        box_xyxy = compute_polygon_bounds(coordinates)
    return RawAnnotation(class_names.get(class_index, class_index), box_xyxy, location)


def _get_split_directory(scan: ExportedScan) -> PurePosixPath:
    return PurePosixPath(scan.split or "default")


def get_image_path(scan: ExportedScan) -> PurePosixPath:
    """Returns the path of the scan's image in an exported dataset."""
    return _get_split_directory(scan) / "images" / scan.image_path


def serialize_annotations(scans: Sequence[ExportedScan], classes: Sequence[str]) -> dict[str, bytes]:
    """Returns `data.yaml`, and `labels` and `classes.txt` in a directory for each split.

    Ultralytics and CVAT import the whole dataset through the YAML file. Label Studio imports one directory at a time.
    """
    class_names = list_exported_class_names(scans, classes)
    class_list = "".join(f"{name}\n" for name in class_names)
    files = {f"{_get_split_directory(scan)}/classes.txt": class_list for scan in scans}

    split_paths = {scan.split: f"{scan.split}/images" for scan in scans if scan.split}
    if not split_paths:
        # The annotations are exported without images. CVAT rejects a missing directory, but accepts a single list.
        split_paths = {"train": "train.txt"}
        files["train.txt"] = "".join(escape_control_characters(f"./{get_image_path(scan)}") + "\n" for scan in scans)
    config = {**split_paths, "names": dict(enumerate(class_names))}
    files["data.yaml"] = yaml.safe_dump(config, sort_keys=False, allow_unicode=True)

    for scan in scans:
        height, width = scan.record.size_hw
        lines = []
        for label, (x1, y1, x2, y2), _difficult in scan.list_objects(person_label=len(classes)):
            box_cxcywh = ((x1 + x2) / 2 / width, (y1 + y2) / 2 / height, (x2 - x1) / width, (y2 - y1) / height)
            lines.append(f"{label} {' '.join(f'{value:.9f}' for value in box_cxcywh)}\n")
        files[f"{_get_split_directory(scan)}/labels/{scan.image_path.with_suffix('.txt')}"] = "".join(lines)
    return {path: text.encode() for path, text in files.items()}
