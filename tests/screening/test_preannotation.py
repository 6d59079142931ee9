import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support import make_detections, write_files
from tfds_thz.__main__ import main as tfds_main
from tfds_thz.files.csv_io import read_csv
from tfds_thz.files.output import open_output_directory
from tfds_thz.scans.images import encode_png
from thz_jax.inference.result import ScanResult
from thz_jax.metrics.operating_point import OperatingPoint
from thz_jax.screening.preannotation import PreAnnotator

CLASSES = ("GA", "CK")
BOX = (0, 0, 4, 4)
DISJOINT_BOX = (5, 5, 9, 9)


def make_result(path, pixel_value, *boxes, cause=""):
    """Returns the result for a uniform 9 × 9 scan. Each of `boxes` is (label, score, left, top, right, bottom)."""
    detections = make_detections(*boxes)
    return ScanResult(
        boxes_xyxy=detections.boxes_xyxy,
        scores=detections.scores,
        labels=detections.labels,
        classes=CLASSES,
        operating_point=OperatingPoint(threshold=0.4),
        intensity_rule=2,
        path=Path(path),
        cause=cause,
        size_hw=(9, 9),
        pixels=np.full((9, 9), pixel_value, np.uint8),
    )


def save_preannotations(results, annotation_format, output_directory):
    paths = [result.path for result in results]
    annotator = PreAnnotator(annotation_format, inputs=paths, files=paths)
    for result in results:
        annotator.add_result(result)
    with open_output_directory(output_directory, "predict") as output:
        annotator.save(output, CLASSES)


def test_scans_are_ranked_by_descending_uncertainty(tmp_path):
    results = [
        make_result("black.png", 0, cause="the image is blank"),
        make_result("empty.png", 1),
        make_result("confident.png", 2, (0, 0.9, *BOX), (0, 0.1, *BOX)),
        make_result("low_score.png", 3, (0, 0.5, *BOX)),
        make_result("duplicate.png", 3, (0, 0.5, *BOX)),
        make_result("two_classes.png", 4, (0, 0.9, *BOX), (1, 0.8, *BOX)),
        make_result("two_objects.png", 5, (0, 0.5, *BOX), (1, 0.39, *DISJOINT_BOX)),
    ]
    save_preannotations(results, "yolo", tmp_path)
    assert [(row["image"], row["reason"]) for row in read_csv(tmp_path / "to_label.csv")] == [
        ("two_objects.png", "CK 0.39 has no box, and may be an object, at [5, 5, 9, 9]"),
        ("two_classes.png", "GA 0.90 may be CK, at [0, 0, 4, 4]"),
        ("low_score.png", "GA 0.50 may be nothing, at [0, 0, 4, 4]"),
        ("confident.png", "GA 0.90 may be nothing, at [0, 0, 4, 4]"),
        ("empty.png", ""),
        ("black.png", "it has no labels: the image is blank"),
        ("duplicate.png", "a copy of low_score.png"),
    ]


@pytest.mark.parametrize("annotation_format", ["voc", "coco", "yolo"])
def test_file_names_with_control_characters_or_invalid_utf8_are_annotated(tmp_path, annotation_format):
    save_preannotations([make_result("a\n\x01.png", 1, (0, 0.9, *BOX))], annotation_format, tmp_path / "controls")
    split_lists = [file for name in ("default.txt", "train.txt") for file in tmp_path.rglob(name)]
    expected_line_counts = [] if annotation_format == "coco" else [1]
    assert [len(file.read_text().splitlines()) for file in split_lists] == expected_line_counts

    latin_1_result = make_result(tmp_path / "data/images/caf\udce9.png", 1, (1, 0.9, *BOX))
    write_files(tmp_path, {latin_1_result.path: encode_png(latin_1_result.pixels)})
    save_preannotations([latin_1_result], annotation_format, tmp_path / "out")
    shutil.copytree(tmp_path / "out/labels", tmp_path / "data", dirs_exist_ok=True)
    tfds_main(["inspect", str(tmp_path / "data"), "--classes=GA,CK", f"--coco={tmp_path / 'coco.json'}"])
    (annotation,) = json.loads((tmp_path / "coco.json").read_text())["annotations"]
    assert annotation["category_id"] == 2
    assert annotation["bbox"] == pytest.approx(BOX, abs=1e-4)
