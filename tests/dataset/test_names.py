"""Parsing of views and screenings from paths, and the splits that result."""

from collections import defaultdict
from pathlib import PurePosixPath

import pytest

from tests.dataset.test_source import ANNOTATION_XML, build_catalog, make_png
from tfds_thz.__main__ import main
from tfds_thz.names import ScanName, find_view, parse_name
from tfds_thz.summary import format_summary

ROBOFLOW_HASH = "0123456789abcdef" * 2
PATH_TEMPLATES = [
    "{person}_{view}",
    "{person}_{view}_01",
    "{view}_{person}",
    "{person} {view}",
    "{person}{view}",
    "{person}.{view}",
    "{person}/{view}",
    "{person}/scans/{view}_1",
    "{view}/{person}",
    "{view}/{person}_{view}",
    "day/{view} views/{person}",
    "back door/{person}-{view}view",
]


def make_annotated_files(paths):
    """Returns an image and an annotation file for each of `paths`, which have no suffix."""
    image_files = {f"{path}.png": make_png(seed) for seed, path in enumerate(paths)}
    return image_files | {f"{path}.xml": ANNOTATION_XML for path in paths}


def group_paths(catalog, get_key):
    """Returns the set of image paths, without suffixes, for each value of `get_key(record)`."""
    groups = defaultdict(set)
    for record in catalog.records:
        groups[get_key(record)].add(str(catalog.image_files[record.id].path.with_suffix("")))
    return groups


def test_parse_name():
    name = "D_P_F9_CK_F_LA_WB_V_S_back_0101000000"
    assert parse_name(name) == ScanName(
        subject="F9",
        view="back",
        session="D_P_F9_CK_F_LA_WB_V_S_0101000000",
        sitting="D_F9_CK_F_LA_WB_V_S",
        items=(("CK", "F"), ("WB", "V")),
        places=("LA", "S"),
        carries=True,
    )
    assert parse_name(f"{name}_jpg.rf.{ROBOFLOW_HASH}") == parse_name(name)
    assert parse_name(f"{name}_jpg-rf-{ROBOFLOW_HASH}_jpg.rf.{ROBOFLOW_HASH}") == parse_name(name)
    assert parse_name(name.replace("_P_", "_N_")).carries is False
    assert parse_name("visitor 7-Front") == ScanName(view="front", session="visitor 7", sitting="visitor 7")
    assert parse_name("0001") == parse_name("scanner-rf-01") == ScanName()


@pytest.mark.parametrize(
    ("path", "expected_view", "expected_screening"),
    [
        ("in/anna_front_01.png", "front", "in/anna_01"),
        ("back_17.png", "back", "17"),
        ("18 FRONT.png", "front", "18"),
        ("1front9.png", "front", "1_9"),
        ("/in/cy/front.png", "front", "/in/cy"),
        ("front.png", "front", "."),
        ("annaBackView.png", "back", "anna_View"),
        ("张三front.png", "front", "张三"),
        ("knife_on_back_front.png", "front", "knife_on_back"),
        (f"a_front_png.rf.{ROBOFLOW_HASH}.jpg", "front", "a"),
        *((f"in/{stem}.png", "", f"in/{stem}") for stem in ("backpack", "Feedback", "FRONTIER", "WATERFRONT_1")),
    ],
)
def test_find_view_matches_keyword_anywhere_in_path(path, expected_view, expected_screening):
    assert find_view(PurePosixPath(path)) == (expected_view, expected_screening)


def test_find_view_accepts_custom_keywords():
    assert find_view(PurePosixPath("front_Left_3.png"), ["left", "right"]) == ("left", "front_3")


@pytest.mark.parametrize("template", PATH_TEMPLATES)
def test_views_of_screening_are_paired_and_share_split(tmp_path, template):
    screenings = [{template.format(person=person, view=view) for view in ("front", "back")} for person in range(10, 18)]
    screenings.append({template.format(person=99, view="front")})
    paths = sorted(set().union(*screenings))
    catalog = build_catalog(tmp_path / "in", make_annotated_files(paths))

    paths_by_session = group_paths(catalog, lambda record: record.name.session)
    assert sorted(paths_by_session.values(), key=min) == sorted(screenings, key=min)
    assert len({find_view(PurePosixPath(f"{path}.png")).screening for path in paths}) == len(screenings)
    paths_by_split = group_paths(catalog, lambda record: catalog.split_by_id[record.id])
    assert len(paths_by_split) == 3
    for screening_paths in screenings:
        assert any(screening_paths <= split_paths for split_paths in paths_by_split.values())

    main(["convert", str(tmp_path / "in"), "--format=coco", f"--out={tmp_path}/out"])
    converted_names = [(record.id, record.name) for record in build_catalog(tmp_path / "out").records]
    assert converted_names == [(record.id, record.name) for record in catalog.records]


def test_views_in_different_directories_are_paired(tmp_path):
    catalog = build_catalog(tmp_path, make_annotated_files(["clean/a_front", "gun/a_back", "gun/b_front"]))
    paths_by_session = group_paths(catalog, lambda record: record.name.session)
    assert paths_by_session == {"a": {"clean/a_front", "gun/a_back"}, "b": {"gun/b_front"}}


def test_roboflow_copies_share_split_except_under_split_rule_2(tmp_path):
    files = make_annotated_files([f"s{scan}_png.rf.{scan}{copy}" for scan in range(8) for copy in range(3)])
    catalog = build_catalog(tmp_path, files)
    assert len({(image_id[:2], split) for image_id, split in catalog.split_by_id.items()}) == 8
    assert set(catalog.split_by_id.values()) == {"train", "val", "test"}
    assert "Roboflow" not in format_summary(catalog)
    assert "Roboflow's copies of" in format_summary(build_catalog(tmp_path, split_rule=2))


def test_explicit_split_with_roboflow_leakage_gets_note(tmp_path):
    files = make_annotated_files(["train/a_png.rf.1", "test/a_png.rf.2", "train/b_png.rf.3", "train/b_png.rf.4"])
    summary = format_summary(build_catalog(tmp_path, files))
    assert "Note: Roboflow's copies of 1 scans are in several splits, such as those of a," in summary


def test_public_names_are_parsed_after_roboflow_export(tmp_path):
    paths = [
        f"S_P_{subject}_GA_F_C_{view}_0907_jpg.rf.{subject}{view}"
        for subject in ("F1", "F2", "M1", "M2")
        for view in ("front", "back")
    ]
    summary = format_summary(build_catalog(tmp_path, make_annotated_files(paths)))
    assert "People: 4, of whom 0 are in several splits." in summary
