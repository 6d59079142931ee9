"""Id mapping for detections files from other tools. Scan n has one object of class n % 3, at a position unique to n."""

import json

import numpy as np
import pytest

from tests.support import write_files
from tfds_thz import InputError
from tfds_thz.__main__ import main as run_tfds_thz
from tfds_thz.scans.images import encode_png
from thz_jax import evaluate
from thz_jax.data.dataset import open_dataset
from thz_jax.data.settings import DataSettings
from thz_jax.evaluation.id_mapping import IdSchemes, read_detections
from thz_jax.evaluation.predictions import load_predictions

CLASS_NAMES = ["CK", "CP", "GA"]
LABELS = [4, 7, 0]
"""The indices of `CLASS_NAMES` among the public dataset's classes."""
SCAN_NUMBERS_BY_SPLIT = {"test": [1, 2, 3, 4], "valid": [5, 6, 7, 8], "train": [9]}
TEST_NUMBERS = SCAN_NUMBERS_BY_SPLIT["test"]


def get_box_xywh(scan_number):
    return [4, 10 * scan_number, 12, 8]


def make_png(scan_number):
    return encode_png(np.random.default_rng(scan_number).integers(0, 256, (100, 50), dtype=np.uint8))


@pytest.fixture(scope="module")
def yolo_dataset(tmp_path_factory):
    files = {"data.yaml": f"names: {[*CLASS_NAMES, 'HUMAN']}"}
    for split, numbers in SCAN_NUMBERS_BY_SPLIT.items():
        for number in numbers:
            files[f"{split}/images/{number:04d}.png"] = make_png(number)
            files[f"{split}/labels/{number:04d}.txt"] = f"{number % 3} 0.2 {(10 * number + 4) / 100} 0.24 0.08"
    return open_dataset(DataSettings(source=str(write_files(tmp_path_factory.mktemp("yolo"), files))))


@pytest.fixture(scope="module")
def coco_dataset(tmp_path_factory):
    """Each split's file numbers its images from 1 in reverse order, and its categories as 0, 10 and 20."""
    files = {}
    for split, numbers in SCAN_NUMBERS_BY_SPLIT.items():
        number_by_id = dict(enumerate(reversed(numbers), start=1))
        document = {
            "images": [{"id": image_id, "file_name": f"{number}.png"} for image_id, number in number_by_id.items()],
            "categories": [{"id": 10 * index, "name": name} for index, name in enumerate(CLASS_NAMES)],
            "annotations": [
                {"image_id": image_id, "category_id": number % 3 * 10, "bbox": get_box_xywh(number)}
                for image_id, number in number_by_id.items()
            ],
        }
        files[f"{split}/_annotations.coco.json"] = json.dumps(document)
        files |= {f"{split}/{number}.png": make_png(number) for number in numbers}
    return open_dataset(DataSettings(source=str(write_files(tmp_path_factory.mktemp("coco"), files))))


def write_coco_results(directory, rows, file_name="results.json"):
    """Writes `rows` of (image id, category id, xywh box) with a score of 0.9, and returns the file's path."""
    entries = [
        {"image_id": image_id, "category_id": category_id, "bbox": box_xywh, "score": 0.9}
        for image_id, category_id, box_xywh in rows
    ]
    return write_files(directory, {file_name: json.dumps(entries)}) / file_name


def make_native_rows(scan_numbers):
    """Returns the ground truth with file stems as image ids, and one-based labels as category ids."""
    return [(number, LABELS[number % 3] + 1, get_box_xywh(number)) for number in scan_numbers]


def assert_matches_ground_truth(predictions):
    actual = [(detections.boxes_xyxy.tolist(), detections.labels.tolist()) for detections in predictions.detections]
    assert actual == [(record.boxes_xyxy.tolist(), record.labels.tolist()) for record in predictions.records]


@pytest.mark.parametrize("format_image_id", [int, "{:04d}".format])
@pytest.mark.parametrize(
    ("category_ids", "scheme"),
    [([5, 8, 1], None), (LABELS, "classes-from-0"), ([1, 2, 3], "labels"), ([0, 1, 2], "labels-from-0")],
)
def test_category_scheme_is_inferred_from_boxes(yolo_dataset, tmp_path, format_image_id, category_ids, scheme):
    rows = [(format_image_id(number), category_ids[number % 3], get_box_xywh(number)) for number in TEST_NUMBERS]
    predictions = load_predictions(write_coco_results(tmp_path, rows), yolo_dataset, "test")
    assert_matches_ground_truth(predictions)
    assert [note.split("=")[1] for note in predictions.notes] == ([f"{scheme})."] if scheme else [])


def test_person_boxes_are_dropped(yolo_dataset, tmp_path):
    rows = []
    for number in TEST_NUMBERS:
        rows += [(number, 3, [0, 0, 50, 100]), (number, number % 3, get_box_xywh(number))]
    assert_matches_ground_truth(load_predictions(write_coco_results(tmp_path, rows), yolo_dataset, "test"))


def test_coco_ids_are_resolved_in_the_splits_own_file(coco_dataset, tmp_path):
    test_rows = [(5 - number, number % 3 * 10, get_box_xywh(number)) for number in TEST_NUMBERS]
    val_rows = [(9 - number, number % 3 * 10, get_box_xywh(number)) for number in SCAN_NUMBERS_BY_SPLIT["valid"]]
    val_path = write_coco_results(tmp_path, val_rows, "val.json")
    predictions = load_predictions(write_coco_results(tmp_path, test_rows), coco_dataset, "test", val_path)
    assert_matches_ground_truth(predictions)
    assert predictions.calibration.hit_scores == (0.9,) * 4
    assert "--image-ids=coco" in predictions.notes[0]

    native_path = write_coco_results(tmp_path, make_native_rows(TEST_NUMBERS))
    assert_matches_ground_truth(load_predictions(native_path, coco_dataset, "test"))
    with pytest.raises(InputError, match="none on a test scan"):
        load_predictions(val_path, coco_dataset, "test")


def test_ids_written_by_convert_are_resolved(yolo_dataset, tmp_path):
    run_tfds_thz(["convert", yolo_dataset.settings.source, "--format=coco", f"--out={tmp_path}/coco"])
    annotations = json.loads((tmp_path / "coco/annotations/instances_val.json").read_text())["annotations"]
    rows = [(annotation["image_id"], annotation["category_id"], annotation["bbox"]) for annotation in annotations]
    converted_dataset = open_dataset(DataSettings(source=str(tmp_path / "coco")))
    assert_matches_ground_truth(load_predictions(write_coco_results(tmp_path, rows), converted_dataset, "val"))


def test_ambiguous_image_ids_require_a_flag(coco_dataset, tmp_path):
    path = write_coco_results(tmp_path, [(1, 10, get_box_xywh(1)), (2, 0, get_box_xywh(3))])
    with pytest.raises(InputError, match=r"--image-ids=names\), which fits 1 .*--image-ids=coco\), which fits 1"):
        read_detections(path, coco_dataset, "test")
    for scheme, expected_ids in (("names", ["1", "2"]), ("coco", ["4", "3"])):
        assert list(read_detections(path, coco_dataset, "test", IdSchemes(image_ids=scheme)).by_id) == expected_ids


@pytest.mark.parametrize(
    ("rows", "expected_note"),
    [
        (
            [(number, 9, get_box_xywh(number)) for number in TEST_NUMBERS],
            "match 4 annotated objects, but only 0 have their class",
        ),
        ([(number, 1, [0.2, 0.2, 0.1, 0.1]) for number in TEST_NUMBERS], "match only 0 of the 4 annotated objects"),
        ([], "match only 0 of the 4 annotated objects"),
    ],
)
def test_mismatched_file_gets_a_note(yolo_dataset, tmp_path, rows, expected_note):
    (note,) = load_predictions(write_coco_results(tmp_path, rows), yolo_dataset, "test").notes
    assert expected_note in note


def test_note_appears_in_all_outputs_and_written_file_uses_native_ids(yolo_dataset, tmp_path, capsys):
    path = write_coco_results(tmp_path, [(number, number % 3 + 1, get_box_xywh(number)) for number in TEST_NUMBERS])
    flags = [f"--source={yolo_dataset.settings.source}", f"--out={tmp_path}/out", "--category-ids=classes"]
    evaluate.main([f"--detections={path}", *flags])
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())
    assert metrics["voc"]["map"] == 0
    for text in (metrics["notes"][0], capsys.readouterr().out, (tmp_path / "out/report.html").read_text()):
        assert "only 0 have their class" in text
    assert not read_detections(tmp_path / "out/detections.json", yolo_dataset, "test").notes


def test_single_class_accepts_any_category_and_merges_duplicate_boxes(yolo_dataset, tmp_path):
    dataset = open_dataset(yolo_dataset.settings.model_copy(update={"single_class": True}))
    for category_ids in ([0], [5, 8]):
        rows = [(number, category_id, get_box_xywh(number)) for number in TEST_NUMBERS for category_id in category_ids]
        assert_matches_ground_truth(load_predictions(write_coco_results(tmp_path, rows), dataset, "test"))


def test_split_all_notes_that_it_includes_the_calibration_scans(yolo_dataset, tmp_path):
    predictions = load_predictions(write_coco_results(tmp_path, make_native_rows(range(1, 10))), yolo_dataset, "all")
    assert_matches_ground_truth(predictions)
    assert len(predictions.records) == 9
    assert predictions.notes == ("The alarm threshold was chosen on val, which is among these scans.",)


@pytest.mark.parametrize(
    ("invalid_fields", "message"),
    [
        ({"image_id": "0001.jpg"}, "image_id '0001.jpg'"),
        ({"image_id": 77}, "no scan has the image_id 77"),
        ({"category_id": -1}, "category_id -1"),
        ({"category_id": 12}, "category_id 12; they run from 1 to 11"),
        ({"category_id": 10**30}, "0.category_id"),
        ({"score": float("nan")}, "0.score: .*finite"),
        ({"bbox": [0, 0, float("inf"), 1]}, "0.bbox.2: .*finite"),
        ({"bbox": [0, 0, -1, 1]}, "0.bbox.2"),
        ({"bbox": [0, 0, 1]}, "0.bbox"),
        ({"bbox": json.loads("[" * 300 + "]" * 300)}, "not a valid COCO result list"),
    ],
)
def test_invalid_entry_is_rejected_with_its_field_name(yolo_dataset, tmp_path, invalid_fields, message):
    entry = {"image_id": "0001", "category_id": 1, "bbox": [0, 0, 1, 1], "score": 1} | invalid_fields
    path = write_files(tmp_path, {"invalid.json": json.dumps([entry])}) / "invalid.json"
    with pytest.raises(InputError, match=message):
        read_detections(path, yolo_dataset)
