"""The host side of the input pipeline: it samples scans and copies their pixels. Augmentation runs on the device.

A batch is a pure function of the seed and the step, so a resumed run reproduces an uninterrupted one.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field

import jax
import numpy as np

from thz_jax.data.augment_settings import AugmentSettings
from thz_jax.data.sampling import CropSample, TrainingSet, sample_epoch
from thz_jax.data.scans import ResizedScan, ScanSet
from thz_jax.data.transforms.compose import RawBatch
from thz_jax.data.transforms.geometric import MOSAIC_TILE_COUNT
from thz_jax.data.transforms.interface import Example
from thz_jax.structures.batch import PADDING, Targets

_MIN_JITTER_FRACTION = 0.2
"""The minimum range of the random offset of a crop, relative to the crop size."""
_CROP_EDGE_MARGIN_PX = 48
"""In a large crop, the sampled centre can be anywhere but within this distance of the edge."""
_EPOCH_RNG_STREAM = 0
_STEP_RNG_STREAM = 1


@dataclass
class PhaseBatches:
    """The batches of one training phase, indexed by the step within the phase. Indexing is thread-safe.

    The last batch of an epoch is filled by wrapping around to the epoch's first samples.
    """

    scans: ScanSet
    training_set: TrainingSet
    augment: AugmentSettings
    seed: Sequence[int]
    batch_size: int
    """The global batch size."""
    steps_per_epoch: int
    rows: Sequence[int]
    """The indices within each global batch that this process loads."""
    background_indices: Sequence[int] = ()
    """The scans that `Blend` and `Graft` mix in. If empty, all scans without objects are used."""
    _samples_by_epoch: dict[int, list[CropSample]] = field(default_factory=dict)
    _sampling_lock: threading.Lock = field(default_factory=threading.Lock)

    def __getitem__(self, step: int) -> RawBatch:
        """Returns this process's rows of the batch of `step`."""
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        epoch_samples = self._get_epoch_samples(epoch)
        samples = [epoch_samples[step_in_epoch * self.batch_size + row] for row in self.rows]
        tile_count = MOSAIC_TILE_COUNT if self.augment.mosaic else 1

        # Random numbers are drawn for the global batch, so that a row does not depend on the number of processes.
        rng = np.random.default_rng([*self.seed, _STEP_RNG_STREAM, step])
        seeds = rng.integers(2**32, size=(self.batch_size, 2), dtype=np.uint32)[self.rows]
        draws = rng.random((self.batch_size, tile_count, 4))[self.rows]

        scan_indices = []
        for sample, scan_draws in zip(samples, draws[:, :, 0], strict=True):
            scan_indices.append(sample.scan_index)
            scan_indices += _choose_indices(self.training_set.scan_indices, scan_draws[1:])  # the other mosaic tiles
        examples = self._load_examples(
            scan_indices,
            centers_xy=np.array([(sample.x, sample.y) for sample in samples]).repeat(tile_count, axis=0),
            background_draws=draws[:, :, 1].ravel(),
            jitter_draws_xy=draws[:, :, 2:].reshape(-1, 2),
        )
        return RawBatch(jax.tree.map(lambda array: array.reshape(-1, tile_count, *array.shape[1:]), examples), seeds)

    def _load_examples(
        self, scan_indices: list[int], centers_xy: np.ndarray, background_draws: np.ndarray, jitter_draws_xy: np.ndarray
    ) -> Example:
        """Loads N full scans, or N windows from which `Warp` cuts the crops. Every array has a leading axis N.

        Args:
          scan_indices: N indices into `scans`.
          centers_xy: [N, 2] crop centres in normalized coordinates.
          background_draws: [N] uniform numbers in [0, 1) that select the background scans.
          jitter_draws_xy: [N, 2] uniform numbers in [0, 1) that offset the crops.
        """
        scans = [self.scans.load_scan(index) for index in scan_indices]
        sizes_wh = np.array([scan.pixels.shape[::-1] for scan in scans])
        if self.augment.crop_size:
            window_hw = self.augment.build_warp().compute_window_hw()
            crop_wh = np.array(self.augment.crop_size[::-1])
            max_jitter_px = np.maximum(_MIN_JITTER_FRACTION * crop_wh, crop_wh / 2 - _CROP_EDGE_MARGIN_PX)
            jitter_px = max_jitter_px * (2 * jitter_draws_xy - 1)
            origins_xy = np.rint(centers_xy * sizes_wh + jitter_px - np.array(window_hw[::-1]) / 2).astype(int)
        else:
            window_hw = self.scans.canvas_hw
            origins_xy = np.zeros((len(scans), 2), int)

        background = None
        background_pool = self.background_indices or self.scans.clean_indices
        if (self.augment.blend or self.augment.graft) and background_pool:
            backgrounds = [self.scans.load_scan(index) for index in _choose_indices(background_pool, background_draws)]
            background = _extract_windows(backgrounds, origins_xy, window_hw)

        identity = np.broadcast_to(np.eye(2), (len(scans), 2, 2))
        window_to_pixels = np.concatenate([identity, origins_xy[..., None]], axis=-1)
        return Example(
            pixels=_extract_windows(scans, origins_xy, window_hw),
            to_scan=(window_to_pixels / sizes_wh[..., None]).astype(np.float32),
            targets=_stack_targets(scans, origins_xy, self.scans.max_objects),
            background=background,
        )

    def _get_epoch_samples(self, epoch: int) -> list[CropSample]:
        """Returns the samples of `epoch`. The previous epoch stays cached, because threads prefetch out of order."""
        with self._sampling_lock:
            if epoch not in self._samples_by_epoch:
                self._samples_by_epoch.pop(epoch - 2, None)
                self._samples_by_epoch[epoch] = sample_epoch(
                    self.scans.records,
                    self.training_set,
                    self.augment,
                    sample_count=self.steps_per_epoch * self.batch_size,
                    rng=np.random.default_rng([*self.seed, _EPOCH_RNG_STREAM, epoch]),
                )
            return self._samples_by_epoch[epoch]


def _choose_indices(pool: Sequence[int], draws: np.ndarray) -> list[int]:
    """Maps each uniform number in [0, 1) to an element of `pool`."""
    return [pool[int(draw * len(pool))] for draw in draws]


def _stack_targets(scans: Sequence[ResizedScan], origins_xy: np.ndarray, capacity: int) -> Targets:
    """Returns padded boxes [N, capacity, 4], relative to the window origins [N, 2], and labels [N, capacity]."""
    boxes_xyxy = np.tile(np.array([0, 0, 1, 1], np.float32), (len(scans), capacity, 1))
    labels = np.full((len(scans), capacity), PADDING, np.int32)
    for row, scan in enumerate(scans):
        boxes_xyxy[row, : len(scan.labels)] = scan.boxes_xyxy
        labels[row, : len(scan.labels)] = scan.labels
    return Targets(boxes_xyxy - np.tile(origins_xy, 2)[:, None].astype(np.float32), labels)


def _extract_windows(scans: Sequence[ResizedScan], origins_xy: np.ndarray, window_hw: tuple[int, int]) -> np.ndarray:
    """Returns [N, H, W] uint8 windows with the top left corners `origins_xy`, zero-padded outside their scans."""
    height, width = window_hw
    windows = np.zeros((len(scans), height, width), np.uint8)
    for window, scan, (x, y) in zip(windows, scans, origins_xy.tolist(), strict=True):
        overlap = scan.pixels[max(y, 0) : max(y + height, 0), max(x, 0) : max(x + width, 0)]
        top = max(-y, 0)
        left = max(-x, 0)
        window[top : top + overlap.shape[0], left : left + overlap.shape[1]] = overlap
    return windows
