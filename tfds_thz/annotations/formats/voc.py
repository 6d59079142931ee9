"""Pascal VOC: one XML file for each image, with 1-based corner coordinates."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from lxml import etree
from lxml.builder import E

from tfds_thz.annotations.image_index import ImageIndex
from tfds_thz.annotations.raw import (
    ExportedScan,
    ImageAnnotations,
    RawAnnotation,
    SourceAnnotations,
    compute_polygon_bounds,
    compute_rotated_box_bounds,
    list_exported_class_names,
)
from tfds_thz.classes import normalize_name
from tfds_thz.errors import ErrorCollector, InputError
from tfds_thz.files.csv_io import escape_control_characters
from tfds_thz.files.sources import SourceFile, prefer_directory
from tfds_thz.limits import MAX_ANNOTATION_BYTES
from tfds_thz.records import Box

NAME = "Pascal VOC"
_IMAGE_DIRECTORY = "JPEGImages"
_CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")
_GEOMETRY_TAGS = ("bndbox", "robndbox", "polygon")
_ANNOTATION_KEYWORD_PATTERN = re.compile(
    r"[xy]_?(min|max|\d|tl|br)|.*(box|polygon|points|rect|rectangle)|label|class|category"
)


def find_annotation_files(files: Sequence[SourceFile], images: ImageIndex) -> list[SourceFile]:
    """Returns the XML files that are VOC annotations or are named after an image.

    Other XML that is named after an image is included so that it is rejected, and the image is not treated as clean.
    """
    xml_files = prefer_directory([file for file in files if file.suffix == ".xml"], "annotations")
    return [file for file in xml_files if images.find_candidates(file.path) or _is_voc_file(file)]


def _is_voc_file(file: SourceFile) -> bool:
    try:
        _parse_xml(file.read(MAX_ANNOTATION_BYTES), str(file.path))
    except InputError:
        return False
    return True


def read_class_names(files: Sequence[SourceFile], images: ImageIndex) -> list[str]:
    """Returns the classes in CVAT's `labelmap.txt`, whose lines are `name:colour:parts:actions`."""
    lines = [line for file in files if file.path.name == "labelmap.txt" for line in file.read_lines()]
    class_names = [line.rsplit(":", 3)[0] for line in lines if not line.startswith("#")]
    return [name for name in class_names if name != "background"]


def read_annotations(files: Sequence[SourceFile], images: ImageIndex, errors: ErrorCollector) -> SourceAnnotations:
    """Parses all VOC files. An invalid file is added to `errors`, and yields an entry without objects."""
    entries = []
    for file in find_annotation_files(files, images):
        objects: list[RawAnnotation] = []
        size_hw = None
        with errors.collect_errors():
            objects, size_hw = parse_annotation(file.read(MAX_ANNOTATION_BYTES), str(file.path), errors)
        entries.append(ImageAnnotations(file.path, file.path.with_suffix(""), objects, size_hw))
    return SourceAnnotations(entries)


def parse_annotation(
    content: bytes, file_name: str, errors: ErrorCollector
) -> tuple[list[RawAnnotation], tuple[float, float] | None]:
    """Parses one VOC file. The case and namespace of tags are ignored.

    Args:
      content: the XML.
      file_name: identifies the file in error messages.
      errors: receives the errors of individual objects.

    Returns:
      The objects, and the image's (height, width) or None if the file does not record it.

    Raises:
      InputError: if the file as a whole is not a valid VOC annotation.
    """
    root = _parse_xml(content, file_name)
    objects = []
    for number, element in enumerate(_iterate_object_elements(root, file_name), start=1):
        with errors.collect_errors():
            class_name = element.findtext("name", "").strip()
            location = f"{file_name}: object {number} ({class_name!r})"
            difficult = normalize_name(element.findtext("difficult", "")) in ("1", "1.0", "true")
            objects += [RawAnnotation(class_name, box, location, difficult) for box in _parse_boxes(element, location)]
    height = _parse_float_or_nan(root.findtext("size/height", ""))
    width = _parse_float_or_nan(root.findtext("size/width", ""))
    size_hw = (height, width) if height > 0 and width > 0 else None
    return objects, size_hw


def _parse_xml(content: bytes, file_name: str) -> etree._Element:
    """Returns the `<annotation>` root, with all tags in lower case and without namespaces."""
    parser = etree.XMLParser(resolve_entities=False, no_network=True, remove_comments=True, remove_pis=True)
    try:
        root = etree.fromstring(content, parser)
    except etree.XMLSyntaxError as error:
        raise InputError(f"{file_name}: not well-formed XML: {error.msg}") from None
    if next(root.iter(etree.Entity), None) is not None:
        raise InputError(f"{file_name}: XML entities are not accepted")
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        raise InputError(
            f"{file_name}: not a Pascal VOC annotation: its root is <{root.tag}>, not <annotation>. "
            "Export the annotations as Pascal VOC, COCO or YOLO."
        )
    return root


def _iterate_object_elements(
    parent: etree._Element, file_name: str, inside_object: bool = False
) -> Iterator[etree._Element]:
    """Yields each `<object>`, and each element outside an object that has a geometry child.

    Annotations in any other layout raise `InputError`, since ignoring them would make the scan appear clean.
    """
    for element in parent:
        has_geometry = any(child.tag in _GEOMETRY_TAGS for child in element)
        is_object = element.tag == "object" or (has_geometry and not inside_object)
        if is_object:
            yield element
        elif not inside_object and _resembles_annotation(element):
            raise InputError(
                f"{file_name}: <{element.tag}> looks like an annotation, but is not an <object> with a <bndbox>"
            )
        yield from _iterate_object_elements(element, file_name, inside_object or is_object)


def _resembles_annotation(element: etree._Element) -> bool:
    """Returns True for a named `<objects>` or `<item>`, or a non-empty element with an annotation keyword."""
    has_name = element.find("name") is not None or "name" in element.attrib
    if has_name and element.tag.startswith(("ob", "item")):
        return True
    if not (len(element) or element.attrib or (element.text or "").strip()):
        return False
    return any(_ANNOTATION_KEYWORD_PATTERN.fullmatch(name.lower()) for name in (element.tag, *element.attrib))


def _parse_boxes(element: etree._Element, location: str) -> list[Box]:
    """Returns the 0-based, axis-aligned boxes of an object element."""
    polygon_points = [point for point in element.iterfind("polygon//*") if re.fullmatch(r"[xy]\d*", point.tag)]
    boxes = []
    if box_elements := element.findall("bndbox"):
        for box_element in box_elements:
            x1, y1, x2, y2 = _parse_child_numbers(box_element, _CORNER_TAGS, location)
            boxes.append(compute_rotated_box_bounds((x1, y1, x2, y2), _parse_rotation(element, location)))
    elif (rotated_element := element.find("robndbox")) is not None:  # written by roLabelImg
        x, y, width, height, radians = _parse_child_numbers(rotated_element, ("cx", "cy", "w", "h", "angle"), location)
        box_xyxy = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        boxes.append(compute_rotated_box_bounds(box_xyxy, math.degrees(radians)))
    elif polygon_points:
        boxes.append(_parse_polygon_bounds(polygon_points, location))
    else:
        raise InputError(f"{location} needs a <bndbox> with <xmin>, <ymin>, <xmax> and <ymax>")
    return [(x1 - 1, y1 - 1, x2 - 1, y2 - 1) for x1, y1, x2, y2 in boxes]


def _parse_rotation(element: etree._Element, location: str) -> float:
    """Returns an object's rotation in degrees, from CVAT's `rotation` attribute or a `<rotation>` child."""
    text = element.findtext("rotation")
    for attribute in element.iterfind("attributes/attribute"):
        if attribute.findtext("name") == "rotation":
            text = attribute.findtext("value", "")
            break
    return _parse_finite_number(text or "0", "its rotation", location)


def _parse_polygon_bounds(points: Sequence[etree._Element], location: str) -> Box:
    x_values, y_values = (
        [_parse_finite_number(point.text or "", "<polygon>", location) for point in points if point.tag[0] == axis]
        for axis in "xy"
    )
    if len(x_values) != len(y_values):
        raise InputError(f"{location} has {len(x_values)} x values but {len(y_values)} y values in <polygon>")
    return compute_polygon_bounds([value for point_xy in zip(x_values, y_values, strict=True) for value in point_xy])


def _parse_child_numbers(element: etree._Element, tags: Sequence[str], location: str) -> list[float]:
    return [_parse_finite_number(element.findtext(tag, ""), f"<{element.tag}><{tag}>", location) for tag in tags]


def _parse_float_or_nan(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _parse_finite_number(text: str, field_name: str, location: str) -> float:
    value = _parse_float_or_nan(text)
    if not math.isfinite(value):
        raise InputError(f"{location} needs a number in {field_name}, not {text!r}")
    return value


def get_image_path(scan: ExportedScan) -> PurePosixPath:
    """Returns the path of the scan's image in an exported dataset."""
    return _IMAGE_DIRECTORY / scan.image_path


def serialize_annotations(scans: Sequence[ExportedScan], classes: Sequence[str]) -> dict[str, bytes]:
    """Returns an XML file for each scan, a list for each split, and CVAT's `labelmap.txt`."""
    class_names = list_exported_class_names(scans, classes)
    files = {"labelmap.txt": "".join(f"{name}:::\n" for name in ["background", *class_names]).encode()}
    lines_by_split = defaultdict(list)
    for scan in scans:
        height, width = scan.record.size_hw
        elements = [
            E.filename(escape_control_characters(str(scan.image_path))),
            E.size(E.width(str(width)), E.height(str(height)), E.depth("1")),
        ]
        for label, box_xyxy, difficult in scan.list_objects(person_label=len(classes)):
            elements.append(build_object_element(class_names[label], box_xyxy, difficult))
        files[f"Annotations/{scan.image_path.with_suffix('.xml')}"] = serialize_xml(elements)
        list_entry = escape_control_characters(str(scan.image_path.with_suffix("")))
        lines_by_split[scan.split or "default"].append(f"{list_entry}\n")
    return files | {f"ImageSets/Main/{split}.txt": "".join(lines).encode() for split, lines in lines_by_split.items()}


def build_object_element(class_name: str, box_xyxy: Box, difficult: bool | None = None) -> etree._Element:
    """Returns an `<object>` for a 0-based box. If `difficult` is None, VOC's optional flags are omitted."""
    corners = [E(tag, f"{value + 1:.10g}") for tag, value in zip(_CORNER_TAGS, box_xyxy, strict=True)]
    flags = [] if difficult is None else [E.pose("Unspecified"), E.truncated("0"), E.difficult(str(int(difficult)))]
    return E.object(E.name(class_name), *flags, E.bndbox(*corners))


def serialize_xml(elements: Sequence[etree._Element]) -> bytes:
    """Returns a UTF-8 `<annotation>` document with `elements` as its children."""
    return bytes(etree.tostring(E.annotation(*elements), pretty_print=True, encoding="utf-8"))
