from collections import defaultdict

import jax
import numpy as np
import pytest

import thz_jax
from tests.support import make_random_boxes, make_random_variables, reference_iou, reference_nms
from tfds_thz import InputError
from tfds_thz.synthetic import SIZE_HW, SYNTHETIC_CLASSES
from thz_jax import combine
from thz_jax.config import load_config, resolve_settings
from thz_jax.detectors.compact import CompactSettings
from thz_jax.detectors.dense_predictions import DensePredictions, average_teacher_outputs
from thz_jax.detectors.ensemble import weighted_box_fusion
from thz_jax.detectors.interface import compute_training_losses, make_dummy_batch
from thz_jax.inference.ensemble import EnsembleMember, build_ensemble
from thz_jax.inference.model import Model
from thz_jax.inference.model_file import ModelCard, save_model
from thz_jax.structures.batch import ScoredBoxes
from thz_jax.training.initialization import load_initial_weights
from thz_jax.training.run_directory import RunDirectory
from thz_jax.training.teacher import load_teacher

SMALL_COMPACT_FIELDS = {
    "pretrained": "",
    "blocks": (1, 1, 1),
    "width": 4,
    "head_width": 8,
    "head_depth": 1,
    "view_scales": (1.0,),
}
fuse_boxes = jax.jit(weighted_box_fusion, static_argnames=("weights", "iou_threshold", "power"))


def make_member(weight=1.0, model_fields=None, **card_fields):
    settings = CompactSettings(**SMALL_COMPACT_FIELDS | (model_fields or {}))
    card_fields = {"classes": SYNTHETIC_CLASSES, "input_hw": SIZE_HW, "step": 1, "trained_on": ()} | card_fields
    card = ModelCard(model=settings, **card_fields)
    return EnsembleMember("member", card, make_random_variables(settings.build(4)), weight)


def reference_weighted_box_fusion(member_detections, weights, power):
    """Returns a row [x1, y1, x2, y2, score, label] for each cluster, at an IoU threshold of 0.5."""
    boxes, scores, labels = (np.concatenate(field) for field in zip(*member_detections, strict=True))
    cluster_indices = reference_nms(boxes, scores, labels, 0.5)
    candidates = {cluster: defaultdict(list) for cluster in cluster_indices}
    for member_index, detections in enumerate(member_detections):
        for box, score, label in zip(*detections, strict=True):
            cluster = next(i for i in cluster_indices if labels[i] == label and reference_iou(boxes[i], box) > 0.5)
            candidates[cluster][member_index].append((score, tuple(box)))

    rows = []
    for cluster, candidates_by_member in candidates.items():
        box_weights = []
        best_boxes = []
        for member_index, scored_boxes in candidates_by_member.items():
            best_score, best_box = max(scored_boxes)
            box_weights.append(weights[member_index] * best_score**power)
            best_boxes.append(best_box)
        fused_box = np.average(best_boxes, axis=0, weights=box_weights)
        rows.append([*fused_box, sum(box_weights) ** (1 / power), labels[cluster]])
    return rows


def make_jittered_detections(rng, object_boxes_xyxy, count=20):
    boxes_xyxy = object_boxes_xyxy[rng.integers(0, len(object_boxes_xyxy), count)] + rng.normal(0, 1, (count, 1))
    return ScoredBoxes(
        boxes_xyxy=boxes_xyxy.astype(np.float32),
        scores=rng.uniform(0.1, 1, count).astype(np.float32),
        labels=rng.integers(0, 2, count),
    )


@pytest.mark.parametrize("power", [1.0, 2.0])
def test_weighted_box_fusion_matches_reference(power):
    weights = (0.5, 0.3, 0.2)
    for seed in range(5):
        rng = np.random.default_rng(seed)
        object_boxes_xyxy = make_random_boxes(rng, 6)
        member_detections = [make_jittered_detections(rng, object_boxes_xyxy) for _ in weights]
        actual = np.column_stack(fuse_boxes(member_detections, weights=weights, iou_threshold=0.5, power=power))
        expected = reference_weighted_box_fusion(member_detections, weights, power)
        np.testing.assert_allclose(actual[: len(expected)], expected, rtol=1e-4, atol=1e-4)
        assert not actual[len(expected) :, 4].any()


def test_weighted_box_fusion_propagates_nan():
    valid_detections = ScoredBoxes(np.float32([[0, 0, 9, 9]]), np.float32([0.1]), np.array([0]))
    nan_detections = ScoredBoxes(np.full((1, 4), np.nan, np.float32), np.float32([np.nan]), np.array([0]))
    fused = fuse_boxes([valid_detections, nan_detections], weights=(0.5, 0.5), iou_threshold=0.5, power=1.0)
    assert np.isnan(fused.scores[0])


def test_average_teacher_outputs_matches_worked_example():
    def make_predictions(objectness, coordinate, class_probabilities):
        boxes_xyxy = np.full((1, 1, 4), coordinate, np.float32)
        return DensePredictions(
            objectness_logits=np.log([[objectness / (1 - objectness)]]),
            boxes_xyxy=boxes_xyxy,
            class_logits=np.log([[class_probabilities]]),
            class_boxes_xyxy=np.stack([boxes_xyxy, boxes_xyxy], axis=2),
        )

    member_predictions = [make_predictions(0.8, 10, [0.9, 0.1]), make_predictions(0.2, 20, [0.2, 0.8])]
    mean = jax.jit(average_teacher_outputs)(member_predictions, weights=(0.25, 0.75))
    # The first member contributes 0.25 × 0.8 = 0.2 of the mean objectness 0.35, so its box and class weight is 4/7.
    np.testing.assert_allclose(jax.nn.sigmoid(mean.objectness_logits), 0.35, rtol=1e-5)
    np.testing.assert_allclose(jax.nn.softmax(mean.class_logits)[0, 0], [0.6, 0.4], rtol=1e-5)
    np.testing.assert_allclose(mean.boxes_xyxy, 100 / 7, rtol=1e-5)
    np.testing.assert_allclose(mean.class_boxes_xyxy, 100 / 7, rtol=1e-5)


def test_one_pass_disables_tta():
    members = [make_member(), make_member(model_fields={"zoom": 0.5})]
    scan = np.random.default_rng(0).integers(0, 256, SIZE_HW, np.uint8)
    one_pass_model = Model(*build_ensemble(members, one_pass=True), fast=False)
    one_pass_scores = one_pass_model.predict_one(scan).scores
    fast_scores = Model(*build_ensemble(members, one_pass=False), fast=True).predict_one(scan).scores
    tta_scores = Model(*build_ensemble(members)).predict_one(scan).scores
    assert len(one_pass_scores) > 0
    assert np.array_equal(one_pass_scores, fast_scores)
    assert not np.array_equal(one_pass_scores, tta_scores)
    assert not one_pass_model.card.model.has_fast_mode, "calibration would evaluate two identical modes"


def test_build_ensemble_merges_model_cards_and_flattens_nested_ensembles():
    first = make_member(trained_on=("a",), holdout_subjects=("F1", "M1"), stored_kernels="int8")
    second = make_member(weight=3, trained_on=("b",), holdout_subjects=("M1",), stored_kernels="float16")
    pair = EnsembleMember("pair", *build_ensemble([first, second]), weight=2)
    assert pair.card.trained_on == ("a", "b")
    assert pair.card.holdout_subjects == ("M1",)
    assert pair.card.stored_kernels == "float16"
    nested_card, _ = build_ensemble([pair, first])
    assert nested_card.model.weights == (0.5, 1.5, 1)


def test_build_ensemble_rejects_invalid_members():
    member = make_member()
    reversed_classes_card = member.card.model_copy(update={"classes": SYNTHETIC_CLASSES[::-1]})
    with pytest.raises(InputError, match="at least two"):
        build_ensemble([member])
    with pytest.raises(InputError, match="agree in classes"):
        build_ensemble([member, member._replace(name="other", card=reversed_classes_card)])
    with pytest.raises(InputError, match="weights"):
        build_ensemble([member, make_member(weight=0)])


def test_combine_models_does_not_overwrite_existing_file(tmp_path):
    output_path = tmp_path / "existing.safetensors"
    output_path.write_text("existing")
    with pytest.raises(InputError, match="never overwritten"):
        thz_jax.combine_models(["shipped", "shipped_fast"], output_path)


def test_ensemble_serves_as_teacher_and_initializes_from_first_member(tmp_path):
    first = make_member(model_fields={"zoom": 0.5})
    model_path = tmp_path / "ensemble.safetensors"
    save_model(model_path, *build_ensemble([first, make_member(model_fields={"width": 8})]))
    overrides = {"data.classes": SYNTHETIC_CLASSES, "train.init_from": model_path, "train.teacher": model_path}
    settings = RunDirectory(tmp_path / "run").inherit_settings(resolve_settings(load_config("compact_fast"), overrides))
    assert settings.model == first.card.model

    student = settings.model.build(4)
    teacher = load_teacher(settings, SIZE_HW, tmp_path / "teacher.safetensors", is_resumed=False)
    initial_variables = load_initial_weights(student, settings).variables
    jax.tree.map(np.testing.assert_array_equal, initial_variables, first.variables)

    @jax.jit
    def compute_student_losses(batch):
        teacher_outputs = teacher.detector.apply(teacher.variables, batch.images, method="lesson")
        losses, _ = compute_training_losses(student, initial_variables, batch, jax.random.key(0), teacher_outputs)
        return losses

    assert 0 < compute_student_losses(make_dummy_batch((32, 32)))["teacher_object"][0] < np.inf


def test_combine_command_creates_exportable_ensemble(run, voc, tmp_path, capsys):
    """The second member detects nothing, so the ensemble returns the first one's boxes, at 3/4 of their scores."""
    null_member = make_member()
    null_member.variables["params"]["out"]["bias"][0] = -50  # the objectness logit
    null_path = tmp_path / "null.safetensors"
    save_model(null_path, null_member.card, null_member.variables)
    output_path = tmp_path / "ensemble.safetensors"
    combine.main([str(run), str(null_path), "--weights=3,1", f"--source={voc}", f"--out={output_path}"])
    assert "missed" in capsys.readouterr().out

    single_model = thz_jax.load(run)
    ensemble = thz_jax.load(output_path)
    assert ensemble.operating_point.threshold == pytest.approx(0.75 * single_model.operating_point.threshold, abs=0.02)
    scan_paths = sorted(voc.glob("JPEGImages/*"))[:8]
    result_pairs = zip(single_model.detect(scan_paths), ensemble.detect(scan_paths), strict=True)
    expected, actual = max(result_pairs, key=lambda pair: len(pair[0].alarms))
    assert actual.verdict == "ALARM"
    assert actual.alarms.names == expected.alarms.names
    np.testing.assert_allclose(actual.alarms.scores, 0.75 * expected.alarms.scores, atol=1e-5)
    np.testing.assert_allclose(actual.alarms.boxes_xyxy, expected.alarms.boxes_xyxy, atol=0.02)

    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("jax2onnx")
    session = onnxruntime.InferenceSession(thz_jax.load(output_path, fast=True).export(tmp_path / "ensemble.onnx"))
    boxes_xyxy, scores, labels, _ = session.run(None, {"scan": ensemble.detect(actual.path).pixels})
    np.testing.assert_allclose(
        [*boxes_xyxy[0], scores[0], labels[0]], [*actual.boxes_xyxy[0], actual.scores[0], actual.labels[0]], atol=0.02
    )
