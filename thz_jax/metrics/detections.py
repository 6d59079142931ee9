"""The detections of one scan, with IoU and NMS in NumPy."""

from dataclasses import dataclass

import numpy as np

MERGE_IOU = 0.5
"""The IoU threshold of class-agnostic NMS."""


@dataclass(frozen=True, eq=False)
class Detections:
    """The boxes of one scan in its pixel coordinates, sorted by descending score."""

    boxes_xyxy: np.ndarray  # [N, 4]
    scores: np.ndarray  # [N]
    labels: np.ndarray  # [N], zero-based class indices

    @staticmethod
    def from_unsorted(
        boxes_xyxy: np.typing.ArrayLike, scores: np.typing.ArrayLike, labels: np.typing.ArrayLike
    ) -> "Detections":
        """Converts `boxes_xyxy` [N, 4], `scores` [N] and `labels` [N] to arrays, and stable-sorts them by score."""
        unsorted = Detections(
            boxes_xyxy=np.asarray(boxes_xyxy, float).reshape(-1, 4),
            scores=np.asarray(scores, float),
            labels=np.asarray(labels, int),
        )
        return unsorted.take(np.argsort(-unsorted.scores, kind="stable"))

    def __len__(self) -> int:
        return len(self.scores)

    def take(self, selection: np.ndarray | slice) -> "Detections":
        """Returns the detections selected by an index array, a boolean mask or a slice."""
        return Detections(self.boxes_xyxy[selection], self.scores[selection], self.labels[selection])

    def class_agnostic_nms(self) -> "Detections":
        """Applies NMS across classes at `MERGE_IOU`, so that an object keeps only its highest-scoring class."""
        return self.take(nms_keep_mask(pairwise_iou(self.boxes_xyxy, self.boxes_xyxy) > MERGE_IOU))

    def merge_classes(self) -> "Detections":
        """Returns the result of `class_agnostic_nms` with every label set to 0, as a single-class dataset has."""
        merged = self.class_agnostic_nms()
        return Detections(merged.boxes_xyxy, merged.scores, np.zeros_like(merged.labels))


def nms_keep_mask(suppresses: np.ndarray) -> np.ndarray:
    """Runs greedy NMS on N boxes that are sorted by descending score.

    Args:
      suppresses: bool [N, N], true at [i, j] if box i suppresses box j.

    Returns:
      bool [N], true for the boxes that are kept.
    """
    keep_mask = np.ones(len(suppresses), bool)
    for index in np.flatnonzero(np.triu(suppresses, 1).any(axis=1)):
        if keep_mask[index]:
            keep_mask[index + 1 :] &= ~suppresses[index, index + 1 :]
    return keep_mask


def box_areas(boxes_xyxy: np.ndarray) -> np.ndarray:
    """Returns the areas [N] of `boxes_xyxy` [N, 4]."""
    return (boxes_xyxy[:, 2] - boxes_xyxy[:, 0]) * (boxes_xyxy[:, 3] - boxes_xyxy[:, 1])


def pairwise_iou(boxes1_xyxy: np.ndarray, boxes2_xyxy: np.ndarray) -> np.ndarray:
    """Returns the IoU, float64 [N, M], of `boxes1_xyxy` [N, 4] with `boxes2_xyxy` [M, 4]."""
    boxes1 = boxes1_xyxy.astype(float)
    boxes2 = boxes2_xyxy.astype(float)
    width = np.minimum(boxes1[:, None, 2], boxes2[:, 2]) - np.maximum(boxes1[:, None, 0], boxes2[:, 0])
    height = np.minimum(boxes1[:, None, 3], boxes2[:, 3]) - np.maximum(boxes1[:, None, 1], boxes2[:, 1])
    intersection = width.clip(0) * height.clip(0)
    union = box_areas(boxes1)[:, None] + box_areas(boxes2) - intersection
    return intersection / np.maximum(union, 1e-12)
