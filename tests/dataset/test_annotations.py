"""Parsing and normalization of a single Pascal VOC file."""

from pathlib import PurePosixPath

import numpy as np
import pytest

from tfds_thz import CLASSES, InputError
from tfds_thz.annotations.formats.voc import parse_annotation
from tfds_thz.annotations.normalization import AnnotationNormalizer
from tfds_thz.annotations.raw import ImageAnnotations
from tfds_thz.classes import PERSON_LABEL
from tfds_thz.errors import ErrorCollector

CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")


def make_object_xml(name="CK", box=(11, 21, 31, 61), extra_xml=""):
    corners = "".join(f"<{tag}>{value}</{tag}>" for tag, value in zip(CORNER_TAGS, box, strict=True))
    return f"<object>{extra_xml}<name>{name}</name><bndbox>{corners}</bndbox></object>"


def make_rotation_xml(degrees):
    return f"<attributes><attribute><name>rotation</name><value>{degrees}</value></attribute></attributes>"


def parse_objects(body, classes=CLASSES):
    """Returns the objects and the person box of a 50 × 100 image. `body` is a whole file if it is bytes."""
    content = f"<annotation>{body}</annotation>".encode() if isinstance(body, str) else body
    errors = ErrorCollector()
    raw_objects, size_hw = parse_annotation(content, "a.xml", errors)
    annotations = ImageAnnotations(PurePosixPath("a.xml"), PurePosixPath("a"), raw_objects, size_hw)
    normalizer = AnnotationNormalizer(classes, has_explicit_classes=True, resized_labels="refuse", errors=errors)
    objects = normalizer.normalize_annotations(annotations, size_hw=(100, 50), orientation=1)
    normalizer.report_aggregate_errors()
    errors.raise_if_errors("source")
    person_xyxy = next((annotation.box_xyxy for annotation in objects if annotation.label == PERSON_LABEL), None)
    return [annotation for annotation in objects if annotation.label != PERSON_LABEL], person_xyxy


OBJECT_XML = make_object_xml()


@pytest.mark.parametrize(
    "body",
    [
        OBJECT_XML,
        "<size><width>0</width><height>0</height></size><filename>other.jpg</filename>" + OBJECT_XML,
        make_object_xml(box=("11.0", " 21 ", "\n31\n", "6.1e1")),
        make_object_xml(box=(31, 61, 11, 21)),
        make_object_xml(name=" ck "),
        make_object_xml(name="C<!-- note -->K"),
        make_object_xml(extra_xml="<difficult>0</difficult><pose>Left</pose>"),
        make_object_xml(extra_xml=make_object_xml("GA", (1, 1, 5, 5)).replace("object>", "part>")),
        OBJECT_XML.replace("object>", "Object>"),
        OBJECT_XML.upper(),
        OBJECT_XML.replace("object>", "objet>"),
        f"<objects>{OBJECT_XML}</objects>",
        f"<outputs>{OBJECT_XML.replace('object>', 'item>')}</outputs>",
        f'<Annotation xmlns="urn:lab">{OBJECT_XML}</Annotation>'.encode(),
        f"<annotation>{OBJECT_XML}</annotation>".replace("<", "<v:")
        .replace("<v:/", "</v:")
        .replace(">", ' xmlns:v="u">', 1)
        .encode(),
        make_object_xml(box=(1, 31, 41, 51), extra_xml=make_rotation_xml(-90)),
        "<object><name>CK</name><robndbox>"
        "<cx>21</cx><cy>41</cy><w>40</w><h>20</h><angle>1.5707963268</angle></robndbox></object>",
        "<object><name>CK</name><polygon>"
        "<x1>11</x1><y1>30</y1><x2>31</x2><y2>21</y2><x3>20</x3><y3>61</y3></polygon></object>",
    ],
)
def test_xml_variants_parse_to_same_box(body):
    assert parse_objects(body) == ([(4, (10, 20, 30, 60), False)], None)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "GB2312", "GBK"])
def test_declared_encoding_is_used(encoding):
    declaration = f'<?xml version="1.0" encoding="{encoding.removesuffix("-sig")}"?>'
    text = f"{declaration}\r\n<annotation>\r\n{make_object_xml('手机')}</annotation>"
    objects, _ = parse_objects(text.encode(encoding), ["刀", "手机"])
    assert objects == [(1, (10, 20, 30, 60), False)]


def test_person_box_unknown_alias_difficult_flag_and_clipping():
    body = make_object_xml("HUMAN", (1, 1, 51, 101))
    body += make_object_xml("UNKNOWN", (-3, 12.5, 60, 104), "<difficult> 1 </difficult>")
    assert parse_objects(body) == ([(10, (0, 11.5, 50, 100), True)], (0, 0, 50, 100))


def test_lines_are_widened_and_points_are_dropped():
    lines = make_object_xml(box=(11, 21, 11, 61)) + make_object_xml(box=(11, 101, 31, 101))
    objects, _ = parse_objects(lines + make_object_xml(box=(5, 5, 5, 5)))
    assert [annotation.box_xyxy for annotation in objects] == [(10, 20, 11, 60), (10, 99, 30, 100)]


def test_rotated_box_becomes_its_axis_aligned_bounds():
    (annotation,), _ = parse_objects(make_object_xml(box=(16, 46, 36, 56), extra_xml=make_rotation_xml(30)))
    half_width = 10 * 3**0.5 / 2 + 5 / 2
    half_height = 10 / 2 + 5 * 3**0.5 / 2
    assert annotation.box_xyxy == pytest.approx((25 - half_width, 50 - half_height, 25 + half_width, 50 + half_height))


def test_file_without_objects_is_clean_scan():
    boilerplate = "<filename>a.jpg</filename><source><annotation>VOC</annotation></source><owner><name>A</name></owner>"
    assert parse_objects(boilerplate + "<objects/>") == ([], None)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (make_object_xml(box=(70, 21, 70, 61)), r"a.xml: object 1 \('CK'\) has a box with no area"),
        ("<thing><name>CK</name><bbox>1 2 3 4</bbox></thing>", "a.xml: <bbox> looks like an annotation"),
        ('<region x1="1" y1="2" x2="3" y2="4"/>', "a.xml: <region> looks like an annotation"),
        ("<Objct><name>CK</name><at>1 2 3 4</at></Objct>", "a.xml: <objct> looks like an annotation"),
        (make_object_xml(box=(1.1, 1.2, 1.5, 1.6)), "need pixels, not fractions"),
        (OBJECT_XML + make_object_xml(box=(70, 21, 90, 61)), "object 2 .* no area"),
        (
            make_object_xml(name="sword"),
            "(?s)'sword': 1 object, the first in a.xml.*known classes are GA, KK.*,UN,sword",
        ),
        (make_object_xml(box=(11, "nan", 31, 61)), "<ymin>, not 'nan'"),
        (make_object_xml(box=(11, "12,5", 31, 61)), "<ymin>, not '12,5'"),
        ("<object><name>CK</name></object>", "<xmin>"),
        (b"<annotation><object>", "a.xml: not well-formed"),
        (b"", "a.xml: not well-formed"),
        (b"<annotations><image><box/></image></annotations>", "not a Pascal VOC annotation"),
        (b'<!DOCTYPE a [<!ENTITY x "CK">]><annotation><name>&x;</name></annotation>', "a.xml: XML entities"),
        (OBJECT_XML * 1001, "over the limit of 1000"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_xml_raises_specific_error(body, message):
    with pytest.raises(InputError, match=message):
        parse_objects(body)


def test_external_entity_is_rejected(tmp_path):
    external_file = tmp_path / "external"
    external_file.write_text("CK")
    doctype = f'<!DOCTYPE a [<!ENTITY x SYSTEM "{external_file.as_uri()}">]>'
    with pytest.raises(InputError, match="entities"):
        parse_objects(f"{doctype}<annotation>{make_object_xml('&x;')}</annotation>".encode())


@pytest.mark.parametrize("seed", range(40))
def test_randomly_formatted_boxes_round_trip(seed):
    rng = np.random.default_rng(seed)
    expected = []
    body = ""
    for _ in range(rng.integers(5)):
        (x1, x2), (y1, y2) = (np.sort(rng.choice(2 * size + 1, 2, replace=False)) / 2 for size in (50, 100))
        if max(x2 - x1, y2 - y1) < 1:
            continue
        label = int(rng.integers(11))
        expected.append((label, (x1, y1, x2, y2), False))
        first_x, second_x = rng.permutation([x1, x2])
        first_y, second_y = rng.permutation([y1, y2])
        number_formats = rng.choice(["{:g}", "{:.3f}", " {} ", "\r\n\t{:e}"], 4)
        values = (first_x, first_y, second_x, second_y)
        corners = [
            f"<{tag}>{number_format.format(value + 1)}</{tag}>"
            for tag, number_format, value in zip(CORNER_TAGS, number_formats, values, strict=True)
        ]
        name = rng.choice([CLASSES[label], CLASSES[label].lower(), f" {CLASSES[label].title()} "])
        children = [f"<name>{name}</name>", f"<bndbox>{''.join(rng.permutation(corners))}</bndbox>", "<pose/>"]
        body += f"<object>{''.join(rng.permutation(children))}</object>"
    content = f"<annotation>{body}</annotation>".encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
    objects, _ = parse_objects(content)
    assert objects == expected
