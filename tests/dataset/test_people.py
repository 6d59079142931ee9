"""The people table, and splits by person."""

import dataclasses

import numpy as np
import pytest

from tests.dataset.test_source import build_catalog, make_voc_files
from tests.support import make_record
from tfds_thz import InputError
from tfds_thz.__main__ import main
from tfds_thz.names import ScanName
from tfds_thz.splits.assignment import generate_split
from tfds_thz.synthetic import build_annotation_xml

TABLE = "scan,person,view\na,Zoë,front\nb,Zoë,back\n007,Bo,front\nc_png.rf.0a1b,Bo,front\n"
VOC_FILES = make_voc_files("a", "b", "007", "c_png.rf.0a1b")


@pytest.mark.parametrize(
    "table",
    [
        TABLE,
        "\ufeff" + TABLE.replace(",", ";").replace("\n", "\r\n") + ";;\r\n",
        "Scans of May, by person\n\n" + TABLE.replace(",", "\t"),
        "sep=;\n" + TABLE.replace(",", " ; "),
        TABLE.upper(),
        TABLE.replace("007", "7.0").replace("back", "Back view").replace("Zoë,front", "Zoë,\uff46ront."),
        TABLE.replace("b,Zoë", "JPEGImages\\b.jpg, ZOË").replace("007", "7").replace("c_png.rf.0a1b", "c.png"),
        'Side,Notes,Subject ID,File name\nfront,"x, y",Zoë,a\nback,,Zoë,b\nfront,,Bo,007\nfront,,Bo,C\n',
    ],
)
def test_spreadsheet_variants_give_same_names_and_split(tmp_path, table):
    catalog = build_catalog(tmp_path, VOC_FILES | {"People.CSV": table})
    names = {
        record.id[:3]: (record.name.subject.lower(), record.name.view, record.name.session)
        for record in catalog.records
    }
    assert names == {
        "a": ("zoë", "front", "zoë"),
        "b": ("zoë", "back", "zoë"),
        "007": ("bo", "front", ""),
        "c_p": ("bo", "front", ""),
    }
    assert catalog.split_by_id == build_catalog(tmp_path, {"People.CSV": TABLE}).split_by_id
    assert catalog.split_by_id["a"] == catalog.split_by_id["b"] != catalog.split_by_id["007"]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE.replace("b,Zoë,back\n", ""), "has no person for 1 scans; add rows for b"),
        (TABLE + "a,Bo,front", "has conflicting rows for a"),
        (TABLE.partition("\n")[2], "needs a header row"),
        (TABLE.encode("latin-1"), "UTF-8"),
    ],
)
def test_invalid_table_raises_specific_error(tmp_path, table, message):
    with pytest.raises(InputError, match=message):
        build_catalog(tmp_path, VOC_FILES | {"people.csv": table})


@pytest.mark.parametrize("seed", range(30))
def test_generated_split_keeps_each_subject_in_one_split(seed):
    rng = np.random.default_rng(seed)
    subjects = [f"person {seed} {index}" for index in range(rng.integers(3, 25))]
    records = [
        dataclasses.replace(
            make_record(id=f"{subject} {index}"), fingerprint=rng.bytes(8).hex(), explicit_name=ScanName(subject)
        )
        for subject in subjects
        for index in range(rng.integers(1, 5))
    ]
    split_by_id = generate_split(records)
    subject_split_pairs = {(record.name.subject, split_by_id[record.id]) for record in records}
    splits = [split for _subject, split in subject_split_pairs]
    assert len(splits) == len(subjects)
    assert set(splits) == {"train", "val", "test"}
    assert splits.count("train") >= min(0.6 * len(subjects), len(subjects) - 2)
    assert generate_split(records[::-1]) == split_by_id


def build_catalog_with_carriers(source, rows):
    """Builds a source with a scan for each row of a people table. Only the scan `boxed` has a box."""
    stems = [row.split(",")[0] for row in rows]
    empty_annotations = {f"Annotations/{stem}.xml": build_annotation_xml([]) for stem in stems if stem != "boxed"}
    table = "\n".join(["scan,person,view,session,Carries?,items,places", *rows])
    return build_catalog(source, make_voc_files(*stems) | empty_annotations | {"people.csv": table})


def test_carried_items_are_merged_per_screening_and_survive_conversion(tmp_path):
    merged_items = [("Knife", "chest"), ("phone", "waist"), ("gun", "")]
    expected_by_row = {
        "a,Ann,front,1,YES,Knife + phone,chest + waist": (True, merged_items),
        "b,Ann,back,1.0,,,": (True, merged_items),
        "c,Ann,left,1,yes,gun,": (True, merged_items),
        "d,Ann,front,2,no,knife,chest": (False, []),
        "e,Bo,front,1,1,knife; lighter,leg": (True, [("Knife", "leg"), ("lighter", "leg")]),
        "f,Bo,front,2,,7,": (None, []),
        "boxed,Cy,front,1,no,,": (True, []),
        "g,Cy,back,01,0.0,,": (True, []),
    }
    expected = {row.split(",")[0]: (carries, not carries, items) for row, (carries, items) in expected_by_row.items()}
    original_catalog = build_catalog_with_carriers(tmp_path / "in", list(expected_by_row))
    main(["convert", str(tmp_path / "in"), "--format=voc", f"--out={tmp_path}/out"])
    for catalog in (original_catalog, build_catalog(tmp_path / "out")):
        actual = {record.id: (record.carries, record.is_empty, record.carried_items) for record in catalog.records}
        assert actual == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("a,Ann,front,1,knife,,", "row of a must have yes or no in the column carries, not 'knife'"),
        ("a,Ann,front,1,yes,knife,chest;leg", "row of a has 1 items and 2 places"),
    ],
)
def test_invalid_carrier_columns_raise_specific_error(tmp_path, row, message):
    with pytest.raises(InputError, match=message):
        build_catalog_with_carriers(tmp_path, [row])


def test_subjects_with_same_file_number_get_distinct_sessions(tmp_path):
    table = "scan,person\n" + "".join(f"{number}_front,Ann\n{number}_back,Bo\n" for number in (1, 2))
    catalog = build_catalog(tmp_path, make_voc_files("1_front", "1_back", "2_front", "2_back") | {"people.csv": table})
    assert [record.name.session for record in catalog.records] == ["bo/1", "ann/1", "bo/2", "ann/2"]
    assert len(set(catalog.split_by_id.values())) == 2
