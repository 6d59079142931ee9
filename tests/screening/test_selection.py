"""`predict --select`, and the terminal output of a large `predict`, with a model whose detections are scripted."""

import io
import json
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from tests.commands.watch_harness import FakeModel, encode_npy
from tests.support import make_detections, write_files
from tfds_thz.__main__ import main as tfds_main
from tfds_thz.errors import InputError
from tfds_thz.files.csv_io import read_csv
from tfds_thz.scans.images import compute_fingerprint, decode_scan, encode_png
from thz_jax import predict
from thz_jax.api.prediction import predict_files
from thz_jax.metrics.operating_point import OperatingPoint

SCAN_HW = (192, 96)
BOX = (10, 20, 30, 50)
DISJOINT_BOX = (50, 100, 80, 140)
CONFIDENT = [(0, 0.99, *BOX)]
POSSIBLE_MISS = [(0, 0.38, *BOX)]
POSSIBLE_FALSE_ALARM = [(0, 0.42, *BOX)]
POSSIBLE_WRONG_CLASS = [(0, 0.9, *BOX), (1, 0.89, *BOX), (2, 0.88, *BOX)]


class ScriptedModel(FakeModel):
    """Returns the boxes and the cause that the test lists for each file stem."""

    classes = ("GA", "CK", "KK")
    operating_point = OperatingPoint(threshold=0.4)

    def __init__(self, boxes_by_stem, cause_by_stem=None, train_scans=()):
        super().__init__()
        self._boxes_by_stem = boxes_by_stem
        self._cause_by_stem = cause_by_stem or {}
        self.card = SimpleNamespace(**vars(FakeModel.card), trained_on=tuple(map(compute_fingerprint, train_scans)))

    def judge(self, files):
        for file in files:
            try:
                pixels = decode_scan(file.read_bytes(), file.name)
            except InputError as error:
                yield self.make_result(make_detections(), path=file, cause=str(error))
                continue
            yield self.make_result(
                make_detections(*self._boxes_by_stem.get(file.stem, ())),
                path=file,
                cause=self._cause_by_stem.get(file.stem, ""),
                size_hw=pixels.shape,
                window_xyxy=(0, 0, *pixels.shape[::-1]),
                pixels=pixels,
            )


def make_scan(pose_seed, speckle_seed=None):
    """Returns a scan whose coarse structure depends on `pose_seed`, and whose speckle depends on both seeds."""
    pose = np.random.default_rng(pose_seed).integers(40, 200, (12, 6)).repeat(16, axis=0).repeat(16, axis=1)
    speckle = np.random.default_rng([pose_seed, speckle_seed or 0, 1]).integers(0, 70, SCAN_HW)
    pixels = (pose + speckle).clip(0, 255).astype(np.uint8)
    pixels[:4, :4] = 255  # so that intensity normalization leaves the values unchanged
    return pixels


def write_distinct_scans(stems):
    write_files(Path("scans"), {f"{stem}.png": encode_png(make_scan(seed)) for seed, stem in enumerate(stems)})


def run_predict(model, **options):
    return predict_files(["scans"], "out", load_model=lambda: model, **options)


def select_scans(model, select_count, annotation_format="coco"):
    """Returns the rows of `to_label.csv`."""
    run_predict(model, annotation_format=annotation_format, select_count=select_count)
    return read_csv(Path("out/to_label.csv"))


def list_images(rows):
    return [row["image"] for row in rows]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_selection_includes_every_kind_of_error_although_wrong_classes_rank_highest(capsys):
    boxes_by_kind = {"class": POSSIBLE_WRONG_CLASS, "miss": POSSIBLE_MISS, "false": POSSIBLE_FALSE_ALARM}
    boxes_by_stem = {f"{kind}{index}": boxes for kind, boxes in boxes_by_kind.items() for index in range(7)}
    write_distinct_scans([*boxes_by_stem, "empty"])
    rows = select_scans(ScriptedModel(boxes_by_stem), 7)
    assert Counter((row["image"][:4], row["kind"], row["reason"]) for row in rows) == {
        ("clas", "wrong class", "GA 0.90 may be CK, at [10, 20, 30, 50]"): 3,
        ("miss", "missed object", "GA 0.38 has no box, and may be an object, at [10, 20, 30, 50]"): 2,
        ("fals", "false alarm", "GA 0.42 may be nothing, at [10, 20, 30, 50]"): 2,
    }
    assert capsys.readouterr().err.splitlines()[-1] == (
        f"Selected 7 of 22 scans into {Path('out/labels')}: 2 for a possible missed object, "
        "2 for a possible false alarm, 3 for a possible wrong class."
    )
    assert sorted(file.name for file in Path("out").rglob("*.png")) == sorted(list_images(rows))


def test_improbable_kind_of_error_gets_no_share_and_scans_without_detections_come_last():
    boxes_by_stem = {"a_confident": CONFIDENT, "miss0": POSSIBLE_MISS, "miss1": POSSIBLE_MISS, "miss2": POSSIBLE_MISS}
    write_distinct_scans(["a_empty", *boxes_by_stem])
    rows = select_scans(ScriptedModel(boxes_by_stem), 9)
    assert list_images(rows) == ["miss0.png", "miss1.png", "miss2.png", "a_confident.png", "a_empty.png"]


def test_second_box_on_an_alarm_is_not_a_missed_object():
    write_distinct_scans(["scan"])
    (row,) = select_scans(ScriptedModel({"scan": [*CONFIDENT, (0, 0.39, 10, 20, 30, 32)]}), 1)
    assert row["kind"] == "false alarm"


def test_near_duplicates_are_skipped(capsys):
    original = make_scan(0)
    jpeg_buffer = io.BytesIO()
    Image.fromarray(original).save(jpeg_buffer, "JPEG", quality=90)
    files = {
        "a_original.png": encode_png(original),
        "b_copy.npy": encode_npy(original.astype(np.uint16) * 16),
        "c_recompressed.jpg": jpeg_buffer.getvalue(),
        "d_mirrored.png": encode_png(original[:, ::-1]),
        "e_same_pose.png": encode_png(make_scan(0, speckle_seed=1)),
        "f_same_pose_other_object.png": encode_png(make_scan(0, speckle_seed=2)),
        "g_other_pose.png": encode_png(make_scan(1)),
    }
    write_files(Path("scans"), files)
    boxes_by_stem = {Path(name).stem: POSSIBLE_MISS for name in files}
    boxes_by_stem["f_same_pose_other_object"] = [(0, 0.38, *DISJOINT_BOX)]
    rows = select_scans(ScriptedModel(boxes_by_stem), 7)
    assert list_images(rows) == ["a_original.png", "f_same_pose_other_object.png", "g_other_pose.png"]
    assert "Skipped: 4 near-duplicate." in capsys.readouterr().err


def test_training_scans_are_selected_only_if_there_is_no_other(capsys):
    write_distinct_scans(["annotated", "new"])
    boxes_by_stem = {"annotated": POSSIBLE_MISS, "new": CONFIDENT}
    assert list_images(select_scans(ScriptedModel(boxes_by_stem, train_scans=[make_scan(0)]), 2)) == ["new.png"]
    assert "Skipped: 1 in the model's training set." in capsys.readouterr().err
    model = ScriptedModel(boxes_by_stem, train_scans=[make_scan(0), make_scan(1)])
    assert list_images(select_scans(model, 1)) == ["annotated.png"]
    assert "trained on all of these scans" in capsys.readouterr().err


def test_unsuitable_scans_are_selected_only_if_most_scans_are(capsys):
    write_distinct_scans("abc")
    write_files(Path("scans"), {"blank.png": encode_png(np.zeros(SCAN_HW, np.uint8)), "corrupt.png": "x"})
    boxes_by_stem = {"a": POSSIBLE_FALSE_ALARM, "b": POSSIBLE_MISS, "c": CONFIDENT, "blank": POSSIBLE_MISS}
    model = ScriptedModel(boxes_by_stem, {"a": "a stuck line", "blank": "the image is blank"})
    assert list_images(select_scans(model, 5)) == ["b.png", "c.png"]
    assert "Skipped: 2 unsuitable." in capsys.readouterr().err
    model = ScriptedModel(boxes_by_stem, dict.fromkeys(boxes_by_stem, "another scanner"))
    assert sorted(list_images(select_scans(model, 5))) == ["a.png", "b.png", "c.png"]
    assert "Most scans are unsuitable" in capsys.readouterr().err


def test_scan_that_changes_during_the_run_is_not_written_with_stale_boxes(capsys):
    class FileChangingModel(ScriptedModel):
        def judge(self, files):
            yield from super().judge(files)
            Path("scans/deleted.png").unlink()
            Path("scans/replaced.png").write_bytes(encode_png(make_scan(9)))

    write_distinct_scans(["deleted", "replaced"])
    assert select_scans(FileChangingModel({"deleted": CONFIDENT, "replaced": CONFIDENT}), 2) == []
    assert "No scan could be selected. Skipped: 2 changed or deleted." in capsys.readouterr().err
    assert not Path("out/labels").exists()


@pytest.mark.parametrize(
    ("annotation_format", "image_directory"), [("voc", "JPEGImages"), ("coco", "images"), ("yolo", "train/images")]
)
def test_selected_scans_are_a_dataset_of_png_files_in_one_directory(annotation_format, image_directory):
    expected_names = {
        "ann/front.npy": "ann_front.png",
        "bo/front.png": "bo_front.png",
        "bo/50% #1\n.png": "50_ _1_.png",
        "caf\udce9.png": "caf_udce9.png",
    }
    scans = {name: make_scan(seed) for seed, name in enumerate(expected_names)}
    files = {
        name: encode_npy(pixels / 255) if name.endswith(".npy") else encode_png(pixels.astype(np.uint16) * 16)
        for name, pixels in scans.items()
    }
    write_files(Path("scans"), files)
    select_scans(ScriptedModel({"front": [(1, 0.5, *BOX), (0, 0.3, *DISJOINT_BOX)]}), 4, annotation_format)
    for name, expected_name in expected_names.items():
        np.testing.assert_array_equal(Image.open(Path("out/labels", image_directory, expected_name)), scans[name])

    tfds_main(["inspect", "out/labels", "--classes=GA,CK,KK", "--coco=coco.json"])
    coco = json.loads(Path("coco.json").read_text())
    assert len(coco["images"]) == 4
    annotations = sorted(coco["annotations"], key=lambda annotation: annotation["image_id"])
    assert [(entry["image_id"], entry["category_id"]) for entry in annotations] == [("ann_front", 2), ("bo_front", 2)]
    assert annotations[0]["bbox"] == pytest.approx([10, 20, 20, 30], abs=1e-3)


def test_colliding_and_long_names_get_distinct_image_files():
    write_distinct_scans(["a#", "A%", "\N{GRINNING FACE}", "x" * 250, "y" + "x" * 249])
    rows = select_scans(ScriptedModel({}), 5, "voc")
    assert len({name.casefold() for name in list_images(rows)}) == 5
    for row in rows:
        np.testing.assert_array_equal(Image.open(Path("out/labels/JPEGImages", row["image"])), Image.open(row["file"]))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--select=5"], "--select requires --labels"),
        (["--select=0", "--labels=coco"], "must be a positive number of scans"),
        (["--select=5", "--labels=coco", "--watch"], "mutually exclusive"),
    ],
)
def test_invalid_select_flags_are_rejected_before_the_model_is_loaded(flags, message):
    with pytest.raises(InputError, match=message):
        predict.main([*flags, "--model=mistyped", "--out=out", "."])


def test_labels_draws_images_only_with_draw_on_scan():
    write_distinct_scans(["alarm", "clear"])
    model = ScriptedModel({"alarm": CONFIDENT})
    run_predict(model, annotation_format="voc")
    assert list(Path("out").rglob("*.png")) == []
    run_predict(model, annotation_format="voc", draw_on_scan=True)
    assert sorted(Path("out").rglob("*.png")) == [Path("out/on_scans/alarm.png"), Path("out/on_scans/clear.png")]


@pytest.mark.parametrize(
    ("scan_count", "is_terminal", "annotation_format", "reports_clear"),
    [(50, True, None, True), (52, True, None, False), (52, False, None, True), (52, False, "coco", False)],
)
def test_large_run_omits_clear_lines_unless_a_program_reads_the_verdicts(
    scan_count, is_terminal, annotation_format, reports_clear, capsys, monkeypatch
):
    person_count = scan_count // 2
    write_distinct_scans(f"{person:02}_{view}" for person in range(person_count) for view in ("front", "back"))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    model = ScriptedModel({"00_front": CONFIDENT}, {"01_back": "a stuck line"})
    assert run_predict(model, people="names", annotation_format=annotation_format) == 1
    captured = capsys.readouterr()
    verdict_counts = Counter(line.split(": ")[1].split()[0] for line in captured.out.splitlines())
    clear_line_count = scan_count + person_count - 4 if reports_clear else 0
    assert verdict_counts == Counter(ALARM=2, UNSUITABLE=2, clear=clear_line_count)
    assert captured.err.splitlines()[-2:] == [
        f"{scan_count} scans: 1 ALARM, 1 UNSUITABLE, {scan_count - 2} clear.",
        f"{person_count} people: 1 ALARM, 1 UNSUITABLE, {person_count - 2} clear.",
    ]
    assert len(read_csv(Path("out/verdicts.csv"))) == scan_count
