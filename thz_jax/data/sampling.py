"""Samples the scans and crop centres of a training epoch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfds_thz.records import ScanRecord
from thz_jax.data.augment_settings import AugmentSettings


class CropSample(NamedTuple):
    """A scan and a crop centre in normalized (0 to 1) coordinates. Training on full scans ignores the centre."""

    scan_index: int
    x: float = 0.5
    y: float = 0.5


class TrainingSet(NamedTuple):
    """The scans and regions that one training phase samples from."""

    scan_indices: Sequence[int]
    """Indices into the train split. A mined hard example occurs twice."""
    regions: Sequence[CropSample] = ()
    """The centres of mined hard regions."""
    region_fraction: float = 0.0
    """The fraction of an epoch's crops that are drawn from `regions`."""


def make_box_samples(scan_index: int, boxes_xyxy: np.ndarray, size_hw: tuple[int, int]) -> list[CropSample]:
    """Returns a sample at the centre of each box. `boxes_xyxy` is [N, 4], in the pixels of a scan of size `size_hw`."""
    centers_xy = (boxes_xyxy[:, :2] + boxes_xyxy[:, 2:]) / 2 / size_hw[::-1]
    return [CropSample(scan_index, x, y) for x, y in centers_xy.tolist()]


def oversample_rare_classes(labels: np.ndarray, balance: float, rng: np.random.Generator) -> list[int]:
    """Returns indices into `labels`, [N], in which each object occurs at least once and rare classes are repeated.

    A class with n objects gets a number of indices proportional to n^(1 − balance), with stochastic rounding.
    """
    class_counts = np.bincount(labels)
    repeat_factors = (class_counts.max() / class_counts[labels]) ** balance
    repeat_counts = (repeat_factors + rng.random(len(labels))).astype(int)
    return np.arange(len(labels)).repeat(repeat_counts).tolist()


def sample_epoch(
    records: Sequence[ScanRecord],
    training_set: TrainingSet,
    settings: AugmentSettings,
    sample_count: int,
    rng: np.random.Generator,
) -> list[CropSample]:
    """Returns the samples of one epoch in random order.

    Without `settings.crop_size`, they cycle through the scans. With it, the fraction `settings.object_share` is centred
    on objects, `training_set.region_fraction` on mined regions, and the rest on random positions.

    Args:
      records: the train split, which `training_set` indexes.
      training_set: the scans and regions to sample from.
      settings: gives the crop size, the fraction of object crops and the class balance.
      sample_count: the length of the result.
      rng: the source of all randomness.
    """
    scan_indices = training_set.scan_indices
    if not settings.crop_size:
        return _draw_samples([CropSample(index) for index in scan_indices], sample_count, rng)

    object_pool = [
        sample
        for index in scan_indices
        if len(records[index].labels)
        for sample in make_box_samples(index, records[index].boxes_xyxy, records[index].size_hw)
    ]
    if settings.balance and object_pool:
        labels = np.concatenate([records[index].labels for index in scan_indices])
        object_pool = [object_pool[index] for index in oversample_rare_classes(labels, settings.balance, rng)]
    samples = _draw_samples(object_pool, int(sample_count * settings.object_share), rng)
    samples += _draw_samples(training_set.regions, int(sample_count * training_set.region_fraction), rng)

    random_centers_xy = rng.uniform((0.1, 0), (0.9, 1), (len(scan_indices), 2)).tolist()
    random_pool = [CropSample(index, x, y) for index, (x, y) in zip(scan_indices, random_centers_xy, strict=True)]
    samples += _draw_samples(random_pool, sample_count - len(samples), rng)
    return _draw_samples(samples, sample_count, rng)


def _draw_samples(pool: Sequence[CropSample], count: int, rng: np.random.Generator) -> list[CropSample]:
    """Cycles through a random permutation of `pool` for `count` samples. An empty pool gives none."""
    if not pool:
        return []
    return [pool[index] for index in np.resize(rng.permutation(len(pool)), count).tolist()]
