"""End-to-end tests that a small version of every detector must pass."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.support import make_record
from tfds_thz import synthetic
from thz_jax import Model, load
from thz_jax.data.letterbox import resize_to_fit
from thz_jax.data.scans import ScanSet
from thz_jax.detectors.compact import CompactSettings
from thz_jax.detectors.faster_rcnn import FasterRcnnSettings
from thz_jax.detectors.interface import compute_eval_losses, init_variables
from thz_jax.detectors.retinanet import RetinaNetSettings
from thz_jax.detectors.yolo import YoloSettings
from thz_jax.inference.model_file import ModelCard, save_model
from thz_jax.metrics.voc import compute_mean_ap
from thz_jax.nets.convnext import ConvNeXtSettings
from thz_jax.structures.batch import PADDING, stack_examples
from thz_jax.training import hem
from thz_jax.training.settings import TrainSettings
from thz_jax.training.step import create_train_state, make_optimizer, make_train_step

FROM_SCRATCH = {"pretrained": "", "norm": "batch"}
SMALL_YOLO_FIELDS = {"blocks": (1,) * 5, "width": 4, "neck_depth": 1}
SMALL_DETECTOR_SETTINGS = [
    RetinaNetSettings(**FROM_SCRATCH, depth=10, width=8, min_level=2, max_level=3, head_width=16, head_depth=1),
    CompactSettings(
        **FROM_SCRATCH,
        backbone=ConvNeXtSettings(),
        blocks=(1, 1, 1),
        width=8,
        head_width=16,
        view_scales=(1.0, 1.1),
        zoom=0.9,
        class_boxes=True,
        skip_rate=0.05,
    ),
    YoloSettings(**SMALL_YOLO_FIELDS),
    YoloSettings(**SMALL_YOLO_FIELDS, kind="yolov4", activation="mish", drop_block=0.02),
    FasterRcnnSettings(
        **FROM_SCRATCH,
        frozen_stages=0,
        blocks=(1,) * 5,
        width=4,
        head_width=32,
        dropout=0,
        anchor_sizes=(16, 32),
        proposals=24,
        regions=12,
    ),
]
CLASSES = ("GA", "KK")
# For each scan, the class and the body region of its objects. The last scan is clean.
SCAN_OBJECTS = [[("GA", "C")], [("KK", "LT"), ("GA", "W")], [("KK", "RT")], []]
NUM_STEPS = 150
TRAIN_SETTINGS = TrainSettings(learning_rate=0.01, schedule="cosine")
OPTIMIZER = make_optimizer(TRAIN_SETTINGS, NUM_STEPS)


def make_scan_set():
    records = []
    pixels_by_id = {}
    for index, scan_objects in enumerate(SCAN_OBJECTS):
        pixels_by_id[str(index)], annotations = synthetic.draw_scan(np.random.default_rng(index), scan_objects)
        # The first annotation is the person.
        objects = [(synthetic.SYNTHETIC_CLASSES.index(name), *box) for name, box in annotations[1:]]
        records.append(make_record(*objects, id=str(index), size_hw=synthetic.SIZE_HW))
    return ScanSet(records, lambda record: pixels_by_id[record.id], synthetic.SIZE_HW)


SCANS = make_scan_set()
SCAN_PIXELS = [SCANS.read_pixels(record) for record in SCANS.records]
BATCH = stack_examples([SCANS[index] for index in range(len(SCAN_OBJECTS))])


def compute_total_losses(detector, variables, batch):
    return sum(compute_eval_losses(detector, variables, batch).values())


class TrainedDetector(NamedTuple):
    model: Model
    compute_losses: Callable
    """Maps a batch to the total loss of each image, in inference mode."""
    train_step: Callable
    create_initial_state: Callable


@pytest.fixture(scope="module", params=SMALL_DETECTOR_SETTINGS, ids=lambda settings: settings.kind)
def trained(request):
    settings = request.param
    detector = settings.build(len(CLASSES))

    @jax.jit
    def create_initial_state():
        return create_train_state(init_variables(detector, jax.random.key(0, impl="rbg")), OPTIMIZER, 0)

    train_step = make_train_step(detector, OPTIMIZER, TRAIN_SETTINGS, seed=0)
    state = create_initial_state()
    for _ in range(NUM_STEPS):
        state, _ = train_step(state, [BATCH])
    card = ModelCard(model=settings, classes=CLASSES, input_hw=synthetic.SIZE_HW, step=NUM_STEPS, trained_on=())
    model = Model(card, jax.device_get(state.variables), fast=True)
    return TrainedDetector(
        model=model,
        compute_losses=partial(jax.jit(partial(compute_total_losses, detector)), model.variables),
        train_step=train_step,
        create_initial_state=create_initial_state,
    )


def test_overfits_four_scans(trained):
    assert compute_mean_ap(SCANS.records, trained.model.detect(SCAN_PIXELS), len(CLASSES)) >= 0.9


def test_clean_scans_have_finite_nonzero_loss_and_gradient(trained):
    clean_batch = BATCH._replace(targets=BATCH.targets._replace(labels=np.full_like(BATCH.targets.labels, PADDING)))
    state, losses = trained.train_step(trained.create_initial_state(), [clean_batch])
    assert 0 < sum(losses.values()) < np.inf
    assert 0 < optax.tree.norm(optax.tree.get(state.optimiser, "mu")) < np.inf


def test_eval_loss_is_independent_of_batch(trained):
    individual_losses = [trained.compute_losses(stack_examples([SCANS[index]]))[0] for index in range(4)]
    np.testing.assert_allclose(trained.compute_losses(BATCH), individual_losses, rtol=1e-3, atol=1e-5)


def test_mislabeled_scans_rank_as_hardest(trained):
    boxes_xyxy = np.copy(BATCH.targets.boxes_xyxy)
    labels = np.copy(BATCH.targets.labels)
    boxes_xyxy[3, 0] = (60, 20, 80, 45)  # a spurious annotation on the clean scan
    labels[3, 0] = 0
    boxes_xyxy[0, 0] += (0, 60, 0, 60)  # a displaced annotation
    losses = trained.compute_losses(
        BATCH._replace(targets=BATCH.targets._replace(boxes_xyxy=boxes_xyxy, labels=labels))
    )
    assert set(hem.rank_scans("0123", losses.tolist())[:2]) == {0, 3}


def test_save_and_load_preserve_detections(trained, tmp_path):
    save_model(tmp_path / "model.safetensors", trained.model.card, trained.model.variables)
    expected = trained.model.detect(SCAN_PIXELS[1])
    actual = load(tmp_path, fast=True).detect(SCAN_PIXELS[1])
    assert len(expected) > 0
    assert (actual.boxes_xyxy == expected.boxes_xyxy).all()
    assert (actual.scores == expected.scores).all()


def test_boxes_are_in_source_image_coordinates(trained):
    """Compares a resized and a cropped scan, each with the exact network input that preprocessing makes of it.

    The detector is overfitted to four scans, so the blur of resizing alone would shift its boxes by up to 5 pixels.
    """
    scan = SCAN_PIXELS[1]
    upscaled = scan.repeat(2, axis=0).repeat(2, axis=1)
    cropped = scan[:, :80]
    zero_padded = scan * (np.arange(96) < 80)
    for image, network_input, scale, atol in (
        (upscaled, resize_to_fit(upscaled, scan.shape), 2, 0.05),
        (cropped, zero_padded, 1, 1),
    ):
        predictions = trained.model.predict_with_candidates([image, network_input])
        actual, expected = (prediction.detections for prediction in predictions)
        best_box_xyxy = actual.boxes_xyxy[actual.labels == expected.labels[0]][0]
        np.testing.assert_allclose(best_box_xyxy / scale, expected.boxes_xyxy[0], atol=atol)


def test_heatmap_peaks_inside_object(trained):
    heatmap = trained.model.compute_heatmap(SCAN_PIXELS[2])
    left, top, right, bottom = SCANS.records[2].boxes_xyxy[0]
    peak_y, peak_x = np.argwhere(heatmap == heatmap.max()).mean(axis=0) + 0.5
    assert heatmap.shape == synthetic.SIZE_HW
    assert left < peak_x < right and top < peak_y < bottom
    assert 0 <= 2 * trained.model.compute_heatmap(SCAN_PIXELS[3]).max() < heatmap.max() <= 1


def test_feature_maps_have_backbone_levels(trained):
    settings = trained.model.card.model
    expected_levels = {"retinanet": [2, 3, 4, 5], "compact": [2, 3, 4], "faster_rcnn": [4]}
    feature_maps = trained.model.extract_features(SCAN_PIXELS[2])
    assert list(feature_maps) == expected_levels.get(settings.kind, [1, 2, 3, 4, 5])
    zoomed_hw = np.rint(np.multiply(synthetic.SIZE_HW, getattr(settings, "zoom", 1)))
    for level, features in feature_maps.items():
        assert features.shape[:-1] == tuple(np.ceil(zoomed_hw / 2**level))
        assert features.dtype == np.float32 and features.std() > 0


def test_bfloat16_detections_match_float32(trained):
    bfloat16_model = Model(trained.model.card, trained.model.variables, fast=True, precision="bfloat16")
    scans = SCAN_PIXELS[:3]
    for actual, expected in zip(bfloat16_model.detect(scans), trained.model.detect(scans), strict=True):
        same_class = actual.take(actual.labels == expected.labels[0])
        assert same_class.scores[0] == pytest.approx(expected.scores[0], abs=0.05)
        np.testing.assert_allclose(same_class.boxes_xyxy[0], expected.boxes_xyxy[0], atol=1.5)


def test_bfloat16_detector_returns_float32_losses(trained):
    bfloat16_detector = trained.model.card.model.build(len(CLASSES), jnp.bfloat16)
    losses = jax.jit(partial(compute_total_losses, bfloat16_detector))(trained.model.variables, BATCH)
    assert losses.dtype == jnp.float32
    np.testing.assert_allclose(losses, trained.compute_losses(BATCH), rtol=0.3, atol=0.15)


def test_bfloat16_training_matches_float32(trained):
    def compute_loss_curve(train_step):
        state = trained.create_initial_state()
        total_losses = []
        for _ in range(30):
            state, losses = train_step(state, [BATCH])
            assert {leaf.dtype for leaf in jax.tree.leaves((losses, state.variables))} == {np.dtype("float32")}
            total_losses.append(float(sum(losses.values())))
        return total_losses

    bfloat16_detector = trained.model.card.model.build(len(CLASSES), jnp.bfloat16)
    actual = compute_loss_curve(make_train_step(bfloat16_detector, OPTIMIZER, TRAIN_SETTINGS, seed=0))
    expected = compute_loss_curve(trained.train_step)
    assert actual[0] == pytest.approx(expected[0], rel=0.03)
    assert actual[0] - min(actual) == pytest.approx(expected[0] - min(expected), rel=0.25)
