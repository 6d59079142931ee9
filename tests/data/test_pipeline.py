from collections import Counter

import jax
import numpy as np
import pytest

from tests.support import make_record
from thz_jax.data.augment_settings import AugmentSettings
from thz_jax.data.pipeline import PhaseBatches
from thz_jax.data.prefetch import prefetch_map
from thz_jax.data.sampling import CropSample, TrainingSet, sample_epoch
from thz_jax.data.scans import ScanSet
from thz_jax.data.transforms.compose import augment_batch
from thz_jax.structures.batch import IGNORED, PADDING

CANVAS_HW = (200, 100)
STRONG_AUGMENTATION = AugmentSettings(
    vertical_flip=0.5, scale=0.2, aspect=0.1, rotate_deg=20, gamma=0.3, crop_size=(64, 64)
)


def render_box_mask(record):
    """Returns a black image in which the record's boxes are white."""
    pixels = np.zeros(record.size_hw, np.uint8)
    for x1, y1, x2, y2 in record.boxes_xyxy.astype(int):
        pixels[y1:y2, x1:x2] = 255
    return pixels


def make_augmented_batch(scans, settings, batch_size, crop_sample=None):
    """Returns one batch. With `crop_sample`, all crops are taken around it."""
    training_set = TrainingSet(range(len(scans)), regions=[crop_sample] if crop_sample else [], region_fraction=1.0)
    settings = settings.model_copy(update={"object_share": 0.0})
    batches = PhaseBatches(
        scans, training_set, settings, seed=(0,), batch_size=batch_size, steps_per_epoch=1, rows=range(batch_size)
    )
    return jax.device_get(jax.jit(augment_batch, static_argnums=0)(settings, batches[0]))


def get_row(batch, row):
    return jax.tree.map(lambda array: array[row], batch)


def make_five_scan_batches(seed, batch_size, steps_per_epoch, rows, cache_mb=0):
    records = [make_record((0, 10, 20 * index, 30, 20 * index + 30)) for index in range(5)]
    scans = ScanSet(records, render_box_mask, CANVAS_HW, cache_mb)
    return PhaseBatches(scans, TrainingSet(range(5)), STRONG_AUGMENTATION, (seed,), batch_size, steps_per_epoch, rows)


@pytest.mark.parametrize("row", range(12))
def test_warp_transforms_box_and_to_scan_with_the_pixels(row):
    scans = ScanSet([make_record((3, 40, 120, 64, 160), size_hw=(400, 200))], render_box_mask, CANVAS_HW)
    images, targets = get_row(make_augmented_batch(scans, STRONG_AUGMENTATION, 12, CropSample(0, 0.26, 0.35)), row)
    rows, columns = np.indices((64, 64)) + 0.5
    centroid_xy = np.array([np.average(columns, weights=images.pixels), np.average(rows, weights=images.pixels)])
    box_xyxy = targets.boxes_xyxy[0]
    np.testing.assert_allclose((box_xyxy[:2] + box_xyxy[2:]) / 2, centroid_xy, atol=0.2)
    np.testing.assert_allclose(images.to_scan @ [*centroid_xy, 1], [0.26, 0.35], atol=0.003)
    assert np.prod(box_xyxy[2:] - box_xyxy[:2]) == pytest.approx((images.pixels > 127).sum(), rel=0.25)
    assert targets.labels.tolist() == [3]


def test_targets_keep_all_boxes_and_boxes_outside_the_crop_are_ignored():
    small_objects = [(1, 2 * index, 190, 2 * index + 1, 195) for index in range(40)]
    scans = ScanSet([make_record(), make_record(*small_objects, (2, 0, 0, 100, 110))], render_box_mask, CANVAS_HW)
    assert scans[0].targets.labels.tolist() == [PADDING] * 41
    assert scans[1].targets.labels.tolist() == [1] * 40 + [2]
    crop = get_row(make_augmented_batch(scans, AugmentSettings(crop_size=(64, 64)), 1, CropSample(1, 0.5, 0.27)), 0)
    assert crop.targets.labels.tolist() == [IGNORED] * 40 + [2]


def test_epoch_samples_each_training_set_entry_once():
    samples = sample_epoch([], TrainingSet([0, 1, 1, 3]), AugmentSettings(), 4, np.random.default_rng(0))
    assert sorted(sample.scan_index for sample in samples) == [0, 1, 1, 3]


def test_crops_are_divided_among_objects_regions_and_random_positions():
    records = [make_record((0, 10, 20, 30, 60)), make_record()]
    object_sample = CropSample(0, 0.2, 0.2)
    region_sample = CropSample(1, 0.7, 0.7)
    training_set = TrainingSet([0, 1], regions=[region_sample], region_fraction=0.3)
    counts = Counter(sample_epoch(records, training_set, STRONG_AUGMENTATION, 100, np.random.default_rng(0)))
    assert (counts[object_sample], counts[region_sample], counts.total()) == (60, 30, 100)


@pytest.mark.parametrize(("balance", "expected_fraction"), [(0, 1 / 17), (0.5, 1 / 5), (1, 1 / 2)])
def test_balance_oversamples_rare_class(balance, expected_fraction):
    records = [make_record((0, 10, 20, 30, 60))] * 16 + [make_record(), make_record((3, 10, 20, 30, 60))]
    settings = STRONG_AUGMENTATION.model_copy(update={"balance": balance, "object_share": 1.0})
    samples = sample_epoch(records, TrainingSet(range(18)), settings, 2720, np.random.default_rng(0))
    counts = Counter(sample.scan_index for sample in samples)
    assert counts[17] == round(2720 * expected_fraction)
    assert len({counts[index] for index in range(16)}) == 1
    assert counts[16] == 0


def test_batches_are_determined_by_seed_and_step():
    def load_pixels(seed, first_step):
        batches = make_five_scan_batches(seed, batch_size=2, steps_per_epoch=3, rows=range(2), cache_mb=1)
        return np.stack([batch.examples.pixels for batch in prefetch_map(batches.__getitem__, range(first_step, 9))])

    pixels = load_pixels(seed=0, first_step=0)
    np.testing.assert_array_equal(pixels[4:], load_pixels(seed=0, first_step=4))
    assert (pixels != load_pixels(seed=1, first_step=0)).any()
    assert (pixels[:3] != pixels[3:6]).any(), "each epoch is resampled"


def test_each_process_loads_its_rows_of_the_same_global_batch():
    global_batch = make_five_scan_batches(0, batch_size=4, steps_per_epoch=2, rows=range(4))[1]
    local_batch = make_five_scan_batches(0, batch_size=4, steps_per_epoch=2, rows=[1, 3])[1]
    jax.tree.map(np.testing.assert_array_equal, get_row(global_batch, [1, 3]), local_batch)


def test_mosaic_boxes_cover_exactly_the_object_pixels():
    records = [make_record((index, 30, 30 * index + 20, 70, 30 * index + 70)) for index in range(4)]
    scans = ScanSet(records, render_box_mask, CANVAS_HW)
    images, targets = make_augmented_batch(scans, AugmentSettings(mosaic=0.8), 24)
    for pixels, boxes_xyxy, labels in zip(images.pixels, targets.boxes_xyxy, targets.labels, strict=True):
        visible_objects = [(0, *box_xyxy) for box_xyxy in boxes_xyxy[labels != PADDING]]
        np.testing.assert_array_equal(pixels, render_box_mask(make_record(*visible_objects)))
        areas = np.prod(boxes_xyxy[:, 2:] - boxes_xyxy[:, :2], axis=1)
        assert (areas[labels >= 0] >= 0.6 * 40 * 50).all()
    assert (targets.labels == IGNORED).any()
    assert (targets.labels >= 0).sum(axis=1).max() > 1


def test_window_contains_every_pixel_that_the_crop_samples():
    scans = ScanSet([make_record((0, 0, 0, 400, 400), size_hw=(400, 400))], render_box_mask, (400, 400))
    batch = make_augmented_batch(scans, STRONG_AUGMENTATION.model_copy(update={"gamma": 0}), 64, CropSample(0))
    assert (batch.images.pixels == 255).all()


def test_flip_preserves_pixel_values_and_letterbox_padding():
    record = make_record((0, 10, 20, 30, 60), size_hw=(200, 80))
    scans = ScanSet([record], render_box_mask, CANVAS_HW)
    images, targets = get_row(make_augmented_batch(scans, AugmentSettings(flip=1), 1), 0)
    np.testing.assert_array_equal(images.pixels, np.pad(render_box_mask(record)[:, ::-1], ((0, 0), (0, 20))))
    assert targets.boxes_xyxy.tolist() == [[50, 20, 70, 60]]


def test_graft_keeps_the_object_and_replaces_the_background():
    records = [make_record((0, 40, 90, 60, 110), id="200"), make_record(id="50")]
    scans = ScanSet(records, lambda record: np.full(record.size_hw, int(record.id), np.uint8), CANVAS_HW)
    images, targets = make_augmented_batch(scans, AugmentSettings(graft=1), 2)
    grafted_pixels, clean_pixels = images.pixels[np.argsort(-targets.labels[:, 0])]
    assert (grafted_pixels[88:112, 40:60] == 200).all()
    assert (grafted_pixels[:50] == 50).all()
    assert (clean_pixels == 50).all()


def test_photometric_transforms_vary_intensity_and_preserve_black_pixels_and_boxes():
    scans = ScanSet([make_record((0, 20, 40, 80, 160))], lambda record: render_box_mask(record) // 2, CANVAS_HW)
    settings = AugmentSettings(flip=0, gamma=0.3, gain=0.2, shade=0.3, sharpen=0.5)
    images, targets = make_augmented_batch(scans, settings, 4)
    assert not images.pixels[:, :38].any()
    assert (targets.boxes_xyxy == [20, 40, 80, 160]).all()
    assert (images.pixels[:, 45:155, 25:75].std(axis=(1, 2)) > 3).all()
    assert len(set(images.pixels[:, 99, 50])) == 4


def test_blend_has_the_configured_probability_and_weight_range():
    """All crops come from a uniform scan of intensity 200, and the background scan is black."""
    records = [make_record((3, 40, 60, 64, 100)), make_record(id="clean")]
    scans = ScanSet(records, lambda record: np.full(record.size_hw, 200 * len(record.labels), np.uint8), CANVAS_HW)
    settings = AugmentSettings(flip=0, blend=0.3, crop_size=(32, 32))
    images, targets = make_augmented_batch(scans, settings, 200, CropSample(0, 0.5, 0.4))
    weights = 1 - images.pixels[:, 16, 16] / 200
    assert (images.pixels == images.pixels[:, :1, :1]).all()
    assert (targets.labels != PADDING).all()
    assert (weights > 0).mean() == pytest.approx(0.3, abs=0.08)
    assert (weights[weights > 0].min(), weights.max()) == pytest.approx((0.1, 0.45), abs=0.03)
