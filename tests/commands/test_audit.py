"""`thz audit`, `thz_jax.audit_labels`, and the detection of annotation errors."""

import shutil
from dataclasses import replace

import lxml.html
import pytest

import thz_jax
from tests.commands.perfect_detections import write_perfect_detections
from tests.support import CLASSES_FLAG, make_detections, make_record, make_tiny_settings, write_files
from tfds_thz import InputError
from tfds_thz.files.csv_io import read_csv
from tfds_thz.files.output import open_output_directory
from tfds_thz.records import propagate_session_boxes
from tfds_thz.synthetic import SYNTHETIC_CLASSES, build_annotation_xml, generate_voc_files
from thz_jax import audit
from thz_jax.data.dataset import open_dataset
from thz_jax.evaluation.audit import audit_with_file
from thz_jax.metrics.label_errors import apply_corrections, find_label_issues
from thz_jax.metrics.metadata_consistency import ClassAgreementCounts, MetadataChecker
from thz_jax.report.audit import save_audit_report

BOX_A = (0, 0, 10, 10)
BOX_B = (60, 60, 70, 70)


@pytest.fixture(scope="module")
def dataset(voc):
    return open_dataset(make_tiny_settings(voc).data)


def count_images(html_path):
    return len(lxml.html.parse(str(html_path)).xpath("//img"))


def test_command_and_api_find_exactly_the_injected_errors(dataset, tmp_path):
    # The scans are renamed, so that their names do not list the carried items.
    files = {
        name.replace("S_P_", "a_"): content.replace(b"S_P_", b"a_") if name.endswith(".txt") else content
        for name, content in generate_voc_files(30).items()
    }
    source = write_files(tmp_path / "voc", files)
    splits = {
        split: [replace(record, id=record.id.replace("S_P_", "a_")) for record in records]
        for split, records in dataset.splits.items()
    }
    all_records = [record for records in splits.values() for record in records]
    detections_path = write_perfect_detections(tmp_path / "perfect.json", all_records)

    unannotated, misclassified, misplaced, *_ = (record for record in splits["train"] if len(record.labels) == 1)
    spurious, original, *_ = (record for record in splits["train"] if not len(record.labels))
    duplicate = next(record for record in splits["test"] if not len(record.labels))
    for record, annotations in (
        (unannotated, []),
        (misclassified, [(SYNTHETIC_CLASSES[misclassified.labels[0] - 1], misclassified.boxes_xyxy[0])]),
        (misplaced, [(SYNTHETIC_CLASSES[misplaced.labels[0]], misplaced.boxes_xyxy[0] + (0, 14, 0, 14))]),
        (spurious, [("GA", BOX_A)]),
    ):
        (source / "Annotations" / f"{record.id}.xml").write_bytes(build_annotation_xml(annotations))
    shutil.copy(source / "JPEGImages" / f"{original.id}.png", source / "JPEGImages" / f"{duplicate.id}.png")

    output_directory = tmp_path / "out"
    flags = [f"--detections={detections_path}", f"--source={source}", CLASSES_FLAG, f"--out={output_directory}"]
    audit.main([*flags, "--gallery"])
    rows = read_csv(output_directory / "audit.csv")
    assert len(rows) == 5
    assert original.id in rows[0]["detail"]
    assert {row["fault"]: row["image_id"] for row in rows} == {
        "duplicate scan": duplicate.id,
        "missing label": unannotated.id,
        "wrong class": misclassified.id,
        "other extent": misplaced.id,
        "label on nothing": spurious.id,
    }
    assert {row["trained_on"] for row in rows} == {"unknown"}
    train_gain = read_csv(output_directory / "tables/gains.csv")[0]
    assert [train_gain[column] for column in ("suspects", "if mended", "share of the error")] == ["4", "100.0", "100.0"]
    assert count_images(output_directory / "audit.html") == 0
    assert count_images(output_directory / "gallery.html") == 5
    audit.main(flags)
    assert not (output_directory / "gallery.html").exists()

    report = thz_jax.audit_labels(source, detections=detections_path, classes=SYNTHETIC_CLASSES)
    assert (report.scan_count, report.summary) == (len(all_records), "")
    assert [(issue.issue_type, issue.image_id) for issue in report.issues] == [
        (row["fault"], row["image_id"]) for row in rows
    ]
    issue_by_type = {issue.issue_type: issue for issue in report.issues}
    assert issue_by_type["duplicate scan"].duplicate_of == original.id
    spurious_issue = issue_by_type["label on nothing"]
    assert (spurious_issue.class_name, spurious_issue.box_xyxy) == ("GA", BOX_A)
    assert spurious_issue.suggested_box_xyxy is None
    missing_issue = issue_by_type["missing label"]
    assert (missing_issue.split, missing_issue.box_xyxy, missing_issue.suggested_score) == ("train", None, 0.9)
    assert missing_issue.suggested_class_name == SYNTHETIC_CLASSES[unannotated.labels[0]]
    assert missing_issue.suggested_box_xyxy == pytest.approx(unannotated.boxes_xyxy[0].tolist())


def test_scans_not_covered_by_detections_file_are_skipped(voc, dataset, tmp_path, capsys):
    path = write_perfect_detections(tmp_path / "val.json", dataset.get_split("val"))
    audit.main([f"--detections={path}", f"--source={voc}", CLASSES_FLAG, f"--out={tmp_path}"])
    assert read_csv(tmp_path / "audit.csv") == []
    assert "of 60. Suspected label issues: 0" in capsys.readouterr().out


def test_audit_with_model_marks_training_scans(run, voc, tmp_path, capsys):
    audit.main([f"--model={run}", f"--source={voc}", f"--out={tmp_path}"])
    rows = read_csv(tmp_path / "audit.csv")
    assert rows
    assert all((row["trained_on"] == "yes") == (row["split"] == "train") for row in rows)
    assert "trained on 36 of these scans (36 in train)" in capsys.readouterr().out
    assert {row["split"] for row in read_csv(tmp_path / "tables/gains.csv")} == {"val", "test"}

    report = thz_jax.audit_labels(voc, model=thz_jax.load(run))
    assert [(issue.image_id, issue.trained_on) for issue in report.issues] == [
        (row["image_id"], row["trained_on"] == "yes") for row in rows
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "shipped", "detections": "detections.json"}, "model and detections are mutually exclusive"),
        ({"gallery": True}, "gallery=True requires an output directory"),
    ],
)
def test_audit_labels_rejects_inconsistent_options(options, message):
    with pytest.raises(InputError, match=message):
        thz_jax.audit_labels(**options)


def test_class_that_detector_always_misses_is_not_flagged():
    records = [make_record((0, *BOX_A))] * 20 + [make_record((1, *BOX_A))] * 8
    detections = [make_detections()] + [make_detections((0, 0.8, *BOX_A))] * 19 + [make_detections()] * 8
    issues = find_label_issues(records, detections)
    assert [(issue.issue_type, issue.issue_score) for issue in issues] == [("label on nothing", 0.5)]


def test_unannotated_object_beside_annotated_one_of_same_class_is_missing_label():
    (issue,) = find_label_issues([make_record((0, *BOX_A))], [make_detections((0, 0.9, *BOX_B), (0, 0.8, *BOX_A))])
    assert issue.issue_type == "missing label"
    assert issue.suggestion.box_xyxy.tolist() == list(BOX_B)


def test_annotations_that_contradict_carried_items_are_flagged():
    gun, knife, unknown = range(3)
    scans = {  # scan id: (annotations, detections)
        "S_P_F1_GA_F_W_front_1": ([(gun, *BOX_A)], [(gun, 0.8, *BOX_A)]),
        "S_P_F1_GA_F_W_back_1": ([], []),
        "S_P_F1_CK_F_W_front_2": ([(unknown, *BOX_A)], [(knife, 0.8, *BOX_A)]),
        "D_P_F1_SS_F_C_CK_F_W_front_3": ([(gun, *BOX_A)], [(knife, 0.8, *BOX_A)]),
        "S_N_F1_GA_F_W_front_4": ([(gun, *BOX_A)], [(gun, 0.8, *BOX_A)]),
        "S_P_F1_GA_F_W_front_5": ([], []),
        "S_P_F1_GA_F_W_back_5": ([], [(gun, 0.8, *BOX_B)]),
        "S_P_F1_CK_F_W_front_6": ([], []),
        "S_P_F1_CK_F_W_back_6": ([], []),
        "S_N_F1_CK_F_W_back_7": ([], []),
    }
    records = propagate_session_boxes([make_record(*objects, id=scan_id) for scan_id, (objects, _) in scans.items()])
    detections = [make_detections(*boxes) for _, boxes in scans.values()]
    checker = MetadataChecker(records, detections, ("GA", "CK", "UN"))
    issues = checker.merge_issues(find_label_issues(records, detections))
    assert sorted((issue.record.id, issue.issue_type, issue.issue_score) for issue in issues) == [
        ("D_P_F1_SS_F_C_CK_F_W_front_3", "class not carried", 0.75),
        ("S_N_F1_GA_F_W_front_4", "class not carried", 0.5),
        ("S_P_F1_CK_F_W_front_2", "wrong class", 0.5),
        ("S_P_F1_CK_F_W_front_6", "carrier without a box", 0.5),
        ("S_P_F1_GA_F_W_back_5", "carrier without a box", 0.75),
    ]
    corrected_records = apply_corrections(records, issues)
    assert [record.labels.tolist() for record in corrected_records[3:8]] == [[knife], [], [], [gun], []]
    assert checker.count_class_agreement() == {
        "an item that was carried": ClassAgreementCounts(1, 1, 1),
        "an item that was not carried": ClassAgreementCounts(2, 2, 1),
        "no item that anybody carried": ClassAgreementCounts(1, 1, 0),
    }


def test_report_names_item_of_unannotated_carrier(dataset, tmp_path):
    record = next(record for record in dataset.get_split("val") if len(record.carried_items) == len(record.labels) == 1)
    item_name = record.carried_items[0].name
    unannotated_record = replace(
        record, labels=record.labels[:0], boxes_xyxy=record.boxes_xyxy[:0], difficult=record.difficult[:0]
    )
    unannotated_dataset = replace(dataset, splits={"val": propagate_session_boxes([unannotated_record])})
    result = audit_with_file(write_perfect_detections(tmp_path / "perfect.json", [record]), unannotated_dataset)
    with open_output_directory(tmp_path / "out", "audit") as output:
        save_audit_report(output, result)
    (row,) = read_csv(tmp_path / "out/audit.csv")
    assert (row["fault"], row["proposed_class"]) == ("carrier without a box", item_name)
    assert f"({item_name}), but no view has an annotation; the detector predicts" in row["detail"]
