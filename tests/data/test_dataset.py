from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import make_record, make_tiny_settings, write_files
from tfds_thz import InputError, synthetic
from tfds_thz.scans.images import compute_fingerprint, encode_png
from thz_jax.data.dataset import compute_native_size, open_dataset
from thz_jax.data.leakage import check_train_overlap
from thz_jax.data.settings import DataSettings
from thz_jax.evaluation.eval_dataset import load_eval_dataset
from thz_jax.inference.model_file import read_model, resolve_model_path


def open_tiny_dataset(source, **overrides):
    return open_dataset(make_tiny_settings(source, **overrides).data)


def generate_unsplit_voc_files(session_count):
    files = synthetic.generate_voc_files(session_count)
    return {name: content for name, content in files.items() if "ImageSets" not in name}


def generate_view_pairs(pair_count):
    stems = [f"{view}_{number}" for number in range(pair_count) for view in ("front", "back")]
    return {f"{stem}.png": encode_png(np.tri(30, 30, index, np.uint8) * 255) for index, stem in enumerate(stems)}


def get_subjects_by_split(dataset):
    return {split: {record.name.subject for record in records} for split, records in dataset.splits.items()}


def get_train_fingerprints(dataset):
    return tuple(record.fingerprint for record in dataset.get_split("train"))


def test_preparation_reports_progress_on_stderr_only(tmp_path, capsys):
    open_tiny_dataset(write_files(tmp_path, synthetic.generate_voc_files(7)))
    captured = capsys.readouterr()
    assert not captured.out
    assert "prepared" in captured.err


def test_holdout_subjects_form_the_test_split(voc):
    dataset = open_tiny_dataset(voc, data__holdout_subjects="F1,M2")
    subjects = get_subjects_by_split(dataset)
    assert subjects["test"] == {"F1", "M2"}
    assert len(dataset.get_split("test")) == 20
    assert not subjects["test"] & (subjects["train"] | subjects["val"])
    assert dataset.split_kind == "held-out"
    with pytest.raises(InputError, match="no scans of subject F9"):
        open_tiny_dataset(voc, data__holdout_subjects="F9")


def test_train_only_source_is_split_by_subject(tmp_path):
    dataset = open_tiny_dataset(write_files(tmp_path / "train", generate_unsplit_voc_files(6)).parent)
    assert dataset.split_kind == "generated"
    assert [len(subjects) for subjects in get_subjects_by_split(dataset).values()] == [4, 1, 1]


def test_val_is_refilled_when_its_subject_is_held_out(tmp_path):
    original = get_subjects_by_split(open_tiny_dataset(write_files(tmp_path, generate_unsplit_voc_files(6))))
    for holdout in (original["val"], original["val"] | original["test"]):
        subjects = get_subjects_by_split(open_tiny_dataset(tmp_path, data__holdout_subjects=",".join(holdout).lower()))
        assert subjects["test"] == holdout
        assert subjects["val"]
        assert subjects["val"].isdisjoint(subjects["train"] | holdout)


def test_people_table_and_class_list_are_applied_to_records(tmp_path):
    files = {f"{stem}.png": encode_png(np.eye(9, 9, index, np.uint8)) for index, stem in enumerate("abc")}
    files |= {f"{stem}.txt": "0 .5 .5 .4 .4" for stem in "abc"} | {"classes.txt": "knife"}
    people_path = tmp_path / "subjects.csv"
    people_path.write_text("scan,person,view\na,Ann,front\nb,Ann,back\nc,Bo,front")
    dataset = open_dataset(DataSettings(source=str(write_files(tmp_path / "scans", files)), people=str(people_path)))
    records = dataset.get_split("all")
    assert {record.id: (record.name.subject, record.name.view, record.name.session) for record in records} == {
        "a": ("Ann", "front", "ann"),
        "b": ("Ann", "back", "ann"),
        "c": ("Bo", "front", "bo"),
    }
    assert dataset.classes == dataset.settings.classes == ("knife",)


def test_intensity_rule_changes_pixels_but_not_splits(tmp_path):
    files = {f"{index}.png": encode_png(np.tri(9, 9, index, np.uint8) * 51) for index in range(8)}
    settings = DataSettings(source=str(write_files(tmp_path, files)), unannotated_is_clean=True)
    latest = open_dataset(settings)
    converted = latest.with_intensity_rule(1)
    expected = open_dataset(settings.model_copy(update={"intensity_rule": 1}))
    assert converted.fingerprint == expected.fingerprint != latest.fingerprint
    assert latest.reader.read_pixels(latest.get_split("val")[0]).max() == 255
    assert converted.reader.read_pixels(converted.get_split("val")[0]).max() == 51


def test_model_of_split_rule_1_is_evaluated_on_its_training_split(tmp_path):
    source = write_files(tmp_path, generate_unsplit_voc_files(12))
    dataset = open_tiny_dataset(source, data__intensity_rule=1, data__split_rule=1)
    card = read_model(resolve_model_path(None))[0].model_copy(
        update={"classes": dataset.classes, "intensity_rule": 1, "trained_on": get_train_fingerprints(dataset)}
    )
    assert dataset.fingerprint == "e2828bd68ac5ab97"  # computed by version 0.2.2
    assert load_eval_dataset([card], {"source": str(tmp_path)}).fingerprint == dataset.fingerprint


def test_model_of_split_rule_2_is_evaluated_on_its_training_split(tmp_path):
    data_fields = {"source": str(write_files(tmp_path, generate_view_pairs(12))), "unannotated_is_clean": True}
    dataset = open_dataset(DataSettings(**data_fields, split_rule=2))
    assert dataset.fingerprint == "c7e31b83ebedb139"  # computed by the release that introduced the rule
    assert dataset.fingerprint != open_dataset(DataSettings(**data_fields)).fingerprint
    card = read_model(resolve_model_path(None, fast=True))[0].model_copy(
        update={"intensity_rule": 2, "trained_on": get_train_fingerprints(dataset)}
    )
    assert load_eval_dataset([card], data_fields).fingerprint == dataset.fingerprint


def test_carrier_is_inferred_from_file_name_or_from_a_box_in_any_split(tmp_path):
    public_stems = [f"S_{state}_F1_CK_F_LA_front_0101" for state in "PN"]
    split_by_annotated_stem = {"front_1": "train", "front_2": "unlisted"}
    split_by_stem = split_by_annotated_stem | dict.fromkeys(["back_1", "back_2", "back_3", *public_stems], "test")
    files = {}
    for index, (stem, split) in enumerate(split_by_stem.items()):
        objects = [("CK", (1, 1, 5, 5))] if stem in split_by_annotated_stem else []
        files[f"{stem}.png"] = encode_png(np.tri(9, 9, index, np.uint8))
        files[f"{stem}.xml"] = synthetic.build_annotation_xml(objects)
        files[f"{split}.txt"] = files.get(f"{split}.txt", "") + f"{stem}\n"
    records = open_dataset(DataSettings(source=str(write_files(tmp_path, files)))).get_split("test")
    assert {record.id: (record.carries, record.carried_items) for record in records} == {
        "back_1": (True, []),
        "back_2": (True, []),
        "back_3": (None, []),
        public_stems[0]: (True, [("CK", "LA")]),
        public_stems[1]: (False, []),
    }


def test_carriers_in_people_table_affect_records_and_fingerprint(tmp_path):
    def open_with_table(carries):
        table = f"scan,person,carries,items,places\nfront_0,Ann,{carries},gun,leg\nback_0,Ann,,,"
        write_files(tmp_path, generate_view_pairs(1) | {"people.csv": table, "test.txt": "front_0\nback_0"})
        return open_dataset(DataSettings(source=str(tmp_path), unannotated_is_clean=True))

    with_carrier = open_with_table("yes")
    without_carrier = open_with_table("no")
    carrier_records = with_carrier.get_split("test")
    assert [(record.is_empty, record.carried_items) for record in carrier_records] == [(False, [("gun", "leg")])] * 2
    assert [record.is_empty for record in without_carrier.get_split("test")] == [True] * 2
    assert with_carrier.fingerprint != without_carrier.fingerprint


def test_single_class_merges_labels_and_max_scans_limits_splits(voc):
    dataset = open_tiny_dataset(voc, data__single_class=True, data__max_scans=5)
    records = dataset.get_split("train")
    assert (dataset.classes, dataset.split_kind, len(records)) == (("object",), "subset", 5)
    assert set(np.concatenate([record.labels for record in records])) == {0}


def test_scan_reader_is_thread_safe(voc):
    dataset = open_tiny_dataset(voc)
    records = dataset.get_split("train") * 4
    with ThreadPoolExecutor(8) as executor:
        fingerprints = list(map(compute_fingerprint, executor.map(dataset.reader.read_pixels, records)))
    assert fingerprints == [record.fingerprint for record in records]


def test_native_size_contains_all_scans_up_to_the_maximum_side():
    assert compute_native_size([make_record(size_hw=(880, 335)), make_record(size_hw=(400, 500))]) == (880, 500)
    assert compute_native_size([make_record(size_hw=(2666, 1000))]) == (1333, 500)


def test_train_overlap_above_one_percent_is_rejected():
    records = [make_record(id=str(index)) for index in range(200)]
    fingerprints = [record.fingerprint for record in records]
    assert check_train_overlap(fingerprints[:2], records, "test") == 2
    assert check_train_overlap(fingerprints, records, "train") == 200
    with pytest.raises(InputError, match=r"3 of the 200 val scans.*papers' lists"):
        check_train_overlap(fingerprints[:3], records, "val")


def test_holdout_fold_is_validated_and_serialized_only_if_set():
    """A new key would change the hashes that name the directories of stored sweeps."""
    assert "holdout_fold" not in DataSettings().model_dump()
    assert DataSettings(holdout_fold=(2, 5)).model_dump()["holdout_fold"] == (2, 5)
    with pytest.raises(ValueError, match=r"number <= count, got \(6, 5\)"):
        DataSettings(holdout_fold=(6, 5))
