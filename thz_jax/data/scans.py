"""The scans of one split, resized to the model's input size."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tfds_thz.records import ScanRecord
from thz_jax.data.letterbox import compute_resized_hw, pad_to_canvas, resize_to_fit
from thz_jax.structures.batch import PADDING, Batch, Targets


class ResizedScan(NamedTuple):
    """A scan that fits the canvas, without padding."""

    pixels: np.ndarray
    """[H, W] uint8."""
    boxes_xyxy: np.ndarray
    """[N, 4], in the coordinates of `pixels`."""
    labels: np.ndarray
    """[N]."""


@dataclass
class ScanSet:
    """An indexable set of resized scans with an LRU cache of decoded pixels.

    Attributes:
      records: the annotations of the scans.
      read_pixels: returns the [H, W] uint8 pixels of a record.
      canvas_hw: the model's input size.
      cache_mb: the capacity of the cache.
      min_object_capacity: the minimum of `max_objects`. Splits with equal `max_objects` share compiled programs.
      max_objects: the number of rows to which targets are padded.
      clean_indices: the scans without an annotated object.
      empty_indices: the clean scans of subjects who carry nothing. Other clean scans can show an unannotated item.
      load_scan: returns the `ResizedScan` at an index, through the cache.
    """

    records: Sequence[ScanRecord]
    read_pixels: Callable[[ScanRecord], np.ndarray]
    canvas_hw: tuple[int, int]
    cache_mb: int = 0
    min_object_capacity: int = 1

    def __post_init__(self) -> None:
        self.max_objects = max(self.min_object_capacity, *(len(record.labels) for record in self.records))
        self.clean_indices = [index for index, record in enumerate(self.records) if not len(record.labels)]
        self.empty_indices = [index for index in self.clean_indices if self.records[index].is_empty]
        cache_size = self.cache_mb * 2**20 // (self.canvas_hw[0] * self.canvas_hw[1])
        self.load_scan = functools.lru_cache(cache_size)(self._load_uncached_scan)

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Batch:
        """Returns the letterboxed scan and its padded targets, without augmentation and without a batch axis."""
        scan = self.load_scan(index)
        return Batch(
            images=pad_to_canvas(scan.pixels, self.canvas_hw),
            targets=pad_targets(scan.boxes_xyxy, scan.labels, self.max_objects),
        )

    def compute_object_sizes_wh(self) -> np.ndarray:
        """Returns the width and height of every object in canvas pixels, as [N, 2]."""
        boxes_xyxy = np.concatenate([self._resize_boxes(record) for record in self.records])
        return boxes_xyxy[:, 2:] - boxes_xyxy[:, :2]

    def _resize_boxes(self, record: ScanRecord) -> np.ndarray:
        scale_xy = np.divide(compute_resized_hw(record.size_hw, self.canvas_hw), record.size_hw)[::-1]
        return record.boxes_xyxy * np.tile(scale_xy, 2)

    def _load_uncached_scan(self, index: int) -> ResizedScan:
        record = self.records[index]
        pixels = resize_to_fit(self.read_pixels(record), self.canvas_hw)
        return ResizedScan(pixels, self._resize_boxes(record), record.labels)


def pad_targets(boxes_xyxy: np.ndarray, labels: np.ndarray, capacity: int) -> Targets:
    """Pads boxes [N, 4] and labels [N] to `capacity` rows, with unit boxes and the label `PADDING`."""
    padded_boxes_xyxy = np.tile(np.array([0, 0, 1, 1], np.float32), (capacity, 1))
    padded_labels = np.full(capacity, PADDING, np.int32)
    padded_boxes_xyxy[: len(labels)] = boxes_xyxy
    padded_labels[: len(labels)] = labels
    return Targets(padded_boxes_xyxy, padded_labels)
