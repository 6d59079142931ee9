"""`--single-class` with detectors and sources whose classes differ. The models are fakes, so nothing is compiled."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

import thz_jax
from tests.support import make_detections, write_detections, write_files
from tfds_thz import InputError
from tfds_thz.scans.images import encode_png
from tfds_thz.synthetic import build_annotation_xml
from thz_jax import evaluate
from thz_jax.inference.model import Model
from thz_jax.metrics.operating_point import OperatingPoint

BOX_XYXY = (10, 10, 30, 30)
SCAN_COUNT = 4


class FakeModel(Model):
    """Predicts `BOX_XYXY` in every scan, once for each of its last two classes."""

    name = "fake"
    path = None
    fast = False
    mode = "accurate"
    precision = "float32"
    card = None
    operating_point = OperatingPoint(threshold=0.5, overridden=True)

    def __init__(self, card, **card_fields):
        self.card = card.model_copy(update=card_fields)

    def predict_with_candidates(self, scans):
        labels = [0] if self.card.single_class else range(len(self.card.classes))[-2:]
        detections = make_detections(*((label, 0.9, *BOX_XYXY) for label in labels))
        return [SimpleNamespace(detections=detections, candidates=detections, is_suitable=True) for _ in scans]


@pytest.fixture(scope="module")
def card():
    return thz_jax.load("shipped_fast").card


def write_source(directory, kind):
    """Writes test scans with one object each, of two classes that no model has."""
    files = {"classes.txt": "bolt\nnut\nHUMAN"} if kind == "named yolo" else {}
    for index in range(SCAN_COUNT):
        files[f"test/{index}.png"] = encode_png(np.random.default_rng(index).integers(0, 256, (100, 50), np.uint8))
        if kind == "voc":
            files[f"test/{index}.xml"] = build_annotation_xml([(("bolt", "nut")[index % 2], BOX_XYXY)])
        else:
            files[f"test/{index}.txt"] = f"{index % 2} 0.4 0.2 0.4 0.2"
    return write_files(directory / "scans", files)


@pytest.mark.parametrize("kind", ["voc", "named yolo", "unnamed yolo"])
def test_models_and_files_of_any_classes_are_compared(card, tmp_path, kind):
    path = tmp_path / "other.json"
    write_detections(path, {"0": make_detections((41, 0.9, *BOX_XYXY), (76, 0.8, *BOX_XYXY))})
    entries = {
        "public": FakeModel(card),
        "other classes": FakeModel(card, classes=("cat", "dog", "fox")),
        "single class": FakeModel(card, single_class=True),
        "file": path,
    }
    result = thz_jax.compare_models(entries, write_source(tmp_path, kind), single_class=True, out=tmp_path / "out")
    for metric in ("map", "single_class_ap", "pd"):
        assert [metrics[metric] for metrics in result.metrics.values()] == [1, 1, 1, 0.25]


def test_model_of_other_classes_requires_single_class(card, tmp_path):
    source = write_source(tmp_path, "named yolo")
    with pytest.raises(InputError, match="pass --single-class"):
        FakeModel(card).evaluate(source)
    metrics = FakeModel(card).evaluate([source], single_class=True, out=tmp_path / "out", gallery=True)
    assert metrics["voc"]["ap"] == {"object": 1}
    rows = json.loads((tmp_path / "out/detections.json").read_text())
    assert [row["category_id"] for row in rows] == [1] * SCAN_COUNT
    assert not thz_jax.audit_labels(source, model=FakeModel(card), single_class=True).issues


def test_single_class_model_makes_the_comparison_single_class(card, tmp_path):
    entries = {"classes": FakeModel(card), "single class": FakeModel(card, single_class=True)}
    result = thz_jax.compare_models(entries, write_source(tmp_path, "voc"))
    assert [metrics["map"] for metrics in result.metrics.values()] == [1, 1]


@pytest.mark.parametrize(
    ("extra_box_xyxy", "flags", "expected_ap"),
    [((0, 0, 50, 100), [], 1), ((0, 60, 9, 69), [], 0.5), ((0, 60, 9, 69), ["--category-ids=labels"], 1)],
)
def test_category_with_the_persons_id_is_dropped_only_if_it_is_the_person(tmp_path, extra_box_xyxy, flags, expected_ap):
    detections = make_detections((2, 0.9, *extra_box_xyxy), (0, 0.8, *BOX_XYXY))  # category 3 is HUMAN in the source
    write_detections(tmp_path / "other.json", {str(index): detections for index in range(SCAN_COUNT)})
    source = write_source(tmp_path, "named yolo")
    evaluate.main(
        [f"--detections={tmp_path}/other.json", f"--source={source}", f"--out={tmp_path}/out", "--single-class", *flags]
    )
    assert json.loads((tmp_path / "out/metrics.json").read_text())["voc"]["single_class_ap"] == expected_ap
