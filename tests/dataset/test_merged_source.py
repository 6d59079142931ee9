"""Several sources read as one: their classes, ids, corrections and splits."""

import argparse
import io
import json
import shutil

import numpy as np
import pytest

from tests.support import write_files
from tfds_thz import CLASSES, InputError
from tfds_thz.__main__ import main as run_tfds_thz
from tfds_thz.dataset.merged_source import open_source
from tfds_thz.files.sources import list_source_paths
from tfds_thz.options import ReadOptions
from tfds_thz.scans.images import encode_png
from tfds_thz.synthetic import build_annotation_xml
from thz_jax.cli.flags import add_data_flags
from thz_jax.config import load_config, resolve_settings
from thz_jax.data.dataset import open_dataset
from thz_jax.data.settings import DataSettings

BOX_XYXY = (10, 10, 30, 30)


def make_pixels(seed):
    return np.random.default_rng(seed).integers(0, 256, (40, 40), dtype=np.uint8)


def write_voc(directory, scans, extra_files=None):
    """Writes `scans`, which maps each path without suffix to (pixel seed, *class names)."""
    files = dict(extra_files or {})
    for stem, (seed, *class_names) in scans.items():
        files[f"{stem}.png"] = encode_png(make_pixels(seed))
        files[f"{stem}.xml"] = build_annotation_xml([(name, BOX_XYXY) for name in class_names])
    return write_files(directory, files)


def make_scans(pattern, numbers, first_seed=0):
    return {pattern.format(number): (first_seed + number, "GA") for number in numbers}


def make_people_table(rows):
    return {"people.csv": "scan,person,view\n" + "".join(",".join(row) + "\n" for row in rows)}


def read_catalog(*paths, people=None, **options):
    return open_source(paths, people).build_catalog(ReadOptions(**options))


def get_class_names(catalog):
    return {record.id: [catalog.classes[label] for label in record.labels] for record in catalog.records}


def get_split_by_id(dataset):
    return {record.id: split for split, records in dataset.splits.items() for record in records}


def test_string_is_split_at_commas_outside_existing_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a", "b", "May 3, 2026"):
        (tmp_path / name).mkdir()
    assert list_source_paths("") == []
    assert list_source_paths("a, b,") == ["a", "b"]
    assert list_source_paths("May 3, 2026") == ["May 3, 2026"]
    assert list_source_paths("a,May 3, 2026,missing") == ["a", "May 3, 2026", "missing"]
    assert list_source_paths(",".join(["x" * 100] * 3)) == ["x" * 100] * 3  # joined, too long for a file name
    (tmp_path / "a,b").mkdir()
    assert list_source_paths("a,b") == ["a,b"]
    assert list_source_paths(["a", tmp_path / "b"]) == ["a", str(tmp_path / "b")]


def test_classes_are_matched_by_name_across_formats(tmp_path):
    voc = write_voc(tmp_path / "voc", {"a": (0, "gun"), "b": (1, "knife")}, {"labelmap.txt": "knife:::\ngun:::"})
    yolo_files = {
        "classes.txt": "unused\nphone\nGun\n",
        "c.png": encode_png(make_pixels(2)),
        "c.txt": "2 0.5 0.5 0.5 0.5\n1 0.5 0.5 0.2 0.2",
    }
    coco_document = {
        "images": [{"id": 1, "file_name": "d.png"}],
        "categories": [{"id": 1, "name": "phone"}, {"id": 2, "name": "knife"}],
        "annotations": [{"image_id": 1, "category_id": 2, "bbox": [10, 10, 20, 20]}],
    }
    yolo = write_files(tmp_path / "yolo", yolo_files)
    coco = write_files(tmp_path / "coco", {"d.png": encode_png(make_pixels(3)), "all.json": json.dumps(coco_document)})
    undeclared = write_voc(tmp_path / "undeclared", {"e": (4, "phone")})
    clean = write_voc(tmp_path / "clean", {"f": (5,)})
    catalog = read_catalog(clean, voc, yolo, shutil.make_archive(coco, "zip", coco), undeclared)
    assert catalog.classes == ("knife", "gun", "phone")
    expected = {"a": ["gun"], "b": ["knife"], "c": ["gun", "phone"], "d": ["knife"], "e": ["phone"], "f": []}
    assert get_class_names(catalog) == expected
    assert read_catalog(write_voc(tmp_path / "public", {"g": (6, "CK")}), yolo).classes == (*CLASSES, "phone", "Gun")


@pytest.mark.parametrize("pattern", ["{}", "train/{}"])
def test_earlier_scans_keep_ids_and_splits(tmp_path, pattern):
    """The split of four scans is rebalanced, so one directory with all scans would split them differently."""
    paths = []
    previous_split_by_id = {}
    for index, count in enumerate([4, 30, 30]):
        paths.append(write_voc(tmp_path / str(index), make_scans(pattern, range(count), first_seed=100 * index)))
        split_by_id = get_split_by_id(open_dataset(DataSettings(source=paths)))
        assert previous_split_by_id.items() < split_by_id.items()
        assert len(split_by_id) == len(previous_split_by_id) + count
        previous_split_by_id = split_by_id


def test_equal_file_names_keep_their_own_pixels_and_screenings(tmp_path):
    first = write_voc(tmp_path / "a", {"1_front": (0, "GA"), "1_back": (1,)})
    second = write_voc(tmp_path / "b", {"1_front": (2,), "1_back": (3,), "2": (4,), "3": (5,)})
    dataset = open_dataset(DataSettings(source=f"{first},{second}"))
    record_by_id = {record.id: record for record in dataset.get_split("all")}
    records = [record_by_id[scan_id] for scan_id in ("1_front", "1_back", "source2/1_front", "source2/1_back")]
    for seed, record in enumerate(records):
        np.testing.assert_array_equal(dataset.reader.read_pixels(record), make_pixels(seed))
    assert [record.name.session for record in records] == ["1", "1", "source2/1", "source2/1"]
    assert [record.is_empty for record in records] == [False, False, True, True]

    run_tfds_thz(["convert", str(first), str(second), "--format=voc", f"--out={tmp_path}/voc"])
    converted = read_catalog(tmp_path / "voc")
    assert get_class_names(converted) == get_class_names(read_catalog(first, second))
    assert converted.split_by_id == get_split_by_id(dataset)


def test_correction_replaces_annotations_and_keeps_id_and_split(tmp_path):
    scans = {"train/a": (0, "GA"), "val/b_front": (1, "GA"), "val/b_back": (2,), "test/c": (3,)}
    first = write_voc(tmp_path / "a", scans)
    second = write_voc(tmp_path / "b", {"train/renamed": (3, "CK", "KK"), "test/b_front": (1,)})
    catalog = read_catalog(first, second)
    assert get_class_names(catalog) == {"a": ["GA"], "b_back": [], "b_front": [], "c": ["CK", "KK"]}
    assert catalog.split_by_id == read_catalog(first).split_by_id
    assert [record.is_empty for record in catalog.records] == [False, True, True, False]
    assert "the annotations of 2 earlier scans are replaced" in catalog.notes[-1]
    third = write_voc(tmp_path / "c", {"c": (3, "SS")})
    assert get_class_names(read_catalog(first, second, third))["c"] == ["SS"]


def test_unlisted_scan_corrects_nothing_and_is_used_once_listed(tmp_path):
    scans = make_scans("{}", range(4))
    first = write_voc(tmp_path / "a", scans, {"train.txt": "0", "val.txt": "1", "test.txt": "2"})
    second = write_voc(tmp_path / "b", {"0": (0,), "3": (3, "CK"), "4": (4,)}, {"train.txt": "3"})
    catalog = read_catalog(first, second)
    assert catalog.split_by_id == {"0": "train", "1": "val", "2": "test", "3": "train"}
    assert get_class_names(catalog) == {"0": ["GA"], "1": ["GA"], "2": ["GA"], "3": ["CK"], "4": []}


def test_other_view_and_reencoded_copy_join_the_earlier_split(tmp_path):
    first = write_voc(tmp_path / "a", {"train/a": (0,), "val/b": (1,), "test/c_front": (2, "GA")})
    second = write_voc(tmp_path / "b", {"train/c_back": (3,), "train/b_png.rf.0a": (4,), "train/d": (5,)})
    catalog = read_catalog(first, second)
    assert [catalog.split_by_id[scan_id] for scan_id in ("c_back", "b_png.rf.0a", "d")] == ["test", "val", "train"]
    (back_view,) = [record for record in catalog.records if record.id == "c_back"]
    assert back_view.carries


def test_later_source_keeps_its_own_val_and_test(tmp_path):
    first = write_voc(tmp_path / "a", make_scans("{}", range(10)))
    catalog = read_catalog(first, write_voc(tmp_path / "b", make_scans("test/{}", range(10, 20))))
    assert {catalog.split_by_id[str(number)] for number in range(10, 20)} == {"test"}
    assert catalog.split_kind == "merged"


@pytest.mark.parametrize("has_shared_table", [False, True])
def test_person_stays_in_one_split_across_sources(tmp_path, has_shared_table):
    first_rows = [(f"a{number}", f"Person {number}", "front") for number in range(5)]
    second_rows = [(f"b{number}", f"PERSON {number}", "front") for number in range(5)]
    first = write_voc(tmp_path / "a", make_scans("a{}", range(5)), make_people_table(first_rows))
    second = write_voc(tmp_path / "b", make_scans("train/b{}", range(5), 10), make_people_table(second_rows))
    table = write_files(tmp_path, make_people_table(first_rows + second_rows)) / "people.csv"
    catalog = read_catalog(first, second, people=table if has_shared_table else None)
    expected_splits = [split for _, split in sorted(read_catalog(first).split_by_id.items())]
    assert set(expected_splits) == {"train", "val", "test"}
    assert [catalog.split_by_id[record.id] for record in catalog.records] == expected_splits * 2
    assert len({record.name.subject for record in catalog.records}) == 5
    assert len({record.name.session for record in catalog.records}) == 10
    assert len(catalog.notes) == 1


def test_correction_identifies_the_person_of_an_earlier_scan(tmp_path):
    first = write_voc(tmp_path / "a", {"train/a": (0,), "test/b": (1,)})
    table = make_people_table([("b", "Ada", ""), ("c", "Ada", "")])
    second = write_voc(tmp_path / "b", {"train/b": (1,), "train/c": (2,)}, table)
    assert read_catalog(first, second).split_by_id == {"a": "train", "b": "test", "c": "test"}
    assert "the person in 1 scans is unknown" in read_catalog(second, first).notes[-1]


def test_person_who_is_in_several_splits_is_split_by_screening(tmp_path):
    first = write_voc(tmp_path / "a", {"train/S_N_F1_A_front_1": (0,), "test/S_N_F1_B_front_2": (1,)})
    scans = make_scans("S_N_F1_C{}_front_3", range(2, 40)) | {"S_N_F1_B_back_2": (99,)}
    split_by_id = read_catalog(first, write_voc(tmp_path / "b", scans)).split_by_id
    assert split_by_id["S_N_F1_B_back_2"] == "test"
    assert 24 <= list(split_by_id.values()).count("train") <= 37


def test_ids_and_splits_do_not_depend_on_the_intensity_rule(tmp_path):
    first = write_voc(tmp_path / "a", make_scans("{}", range(5)))
    files = {}
    for seed in range(4, 30):  # scan 4 is a copy of an earlier one, but only under the latest rule
        buffer = io.BytesIO()
        np.save(buffer, make_pixels(seed).astype(np.uint16) * 16)
        files |= {f"x{seed}.npy": buffer.getvalue(), f"x{seed}.xml": build_annotation_xml([])}
    second = write_files(tmp_path / "b", files)
    latest, legacy = (read_catalog(first, second, intensity_rule=rule) for rule in (2, 1))
    assert len(latest.records) == 30
    assert legacy.split_by_id == latest.split_by_id
    assert legacy.records[-1].fingerprint == read_catalog(second, intensity_rule=1).records[-1].fingerprint


def test_fingerprint_depends_on_content_and_order_but_not_on_paths(tmp_path):
    first = write_voc(tmp_path / "a", make_scans("{}", range(4)))
    second = write_voc(tmp_path / "b", {"0": (0, "CK"), "1": (9,)})
    moved = shutil.copytree(second, tmp_path / "moved, renamed")

    def get_fingerprint(source):
        return open_dataset(resolve_settings(load_config("compact"), {"data.source": source}).data).fingerprint

    assert get_fingerprint([first]) == get_fingerprint(first)
    assert get_fingerprint([first, second]) == get_fingerprint(f"{first},{moved}")
    assert len({get_fingerprint(source) for source in (first, [first, second], [second, first])}) == 3


def test_inspect_accepts_both_forms_and_convert_protects_every_source(tmp_path, capsys):
    first = write_voc(tmp_path / "a", {"a": (0, "GA")})
    second = write_voc(tmp_path / "b", {"b": (1, "GA")})
    run_tfds_thz(["inspect", str(first), str(second), f"--coco={tmp_path}/truth.json"])
    summary = capsys.readouterr().out
    assert "source 2: 1 scans are new" in summary
    assert len(json.loads((tmp_path / "truth.json").read_text())["annotations"]) == 2
    run_tfds_thz(["inspect", f"{first},{second}"])
    assert capsys.readouterr().out == summary
    with pytest.raises(InputError, match="must not contain each other"):
        run_tfds_thz(["convert", f"{first},{second}", "--format=voc", f"--out={second}/out"])


def test_repeated_source_flag_keeps_every_source():
    parser = argparse.ArgumentParser()
    add_data_flags(parser)
    args = parser.parse_args(["--source=first,second", "--source", "third"])
    assert list_source_paths(args.source) == ["first", "second", "third"]


def test_invalid_sources_are_rejected(tmp_path):
    first = write_voc(tmp_path / "a", {"a": (0, "typo")})
    second = write_voc(tmp_path / "b", {"b": (1,)}, {"b2.png": b"corrupt"})
    with pytest.raises(InputError, match=r"(?s)a cannot be used.*'typo'.*b cannot be used.*b2\.png"):
        read_catalog(first, second)
    with pytest.raises(InputError, match="missing does not exist"):
        open_source(f"{first},{tmp_path}/missing")
    with pytest.raises(InputError, match="round_2 is inside the source"):
        read_catalog(first, write_voc(first / "round_2", {"c": (2,)}))
    table = write_files(tmp_path, make_people_table([("d", "Ada", "")])) / "people.csv"
    with pytest.raises(InputError, match="different scans named d"):
        read_catalog(*(write_voc(tmp_path / str(seed), {"d": (seed,)}) for seed in (3, 4)), people=table)
