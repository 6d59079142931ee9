"""Estimates from a model's scores where its alarms on an unannotated scan are wrong or missing."""

from typing import Literal, NamedTuple, get_args

import numpy as np

from thz_jax.inference.result import ScanResult
from thz_jax.metrics.detections import MERGE_IOU, pairwise_iou

ErrorKind = Literal["missed object", "false alarm", "wrong class"]
ERROR_KINDS: tuple[ErrorKind, ...] = get_args(ErrorKind)
MISSED_OBJECT, FALSE_ALARM, WRONG_CLASS = ERROR_KINDS

_EPSILON = 1e-6
_MAX_MISS_IOU = 0.1
"""A box below the threshold that overlaps an alarm by more is another box for that object, and not a missed one."""


class PossibleError(NamedTuple):
    """A detection whose pre-annotation, or the absence of one, may need a correction."""

    kind: ErrorKind
    probability: float
    """A ranking score in (0, 1]. It is not calibrated."""
    box_xyxy: np.ndarray  # [4]
    score: float
    reason: str
    """The error and its location, as text for the annotator."""


class Uncertainty(NamedTuple):
    """How likely a scan's pre-annotations are to need a correction."""

    value: float
    """In [0, 1]. It is a ranking score, not a calibrated probability. `to_label.csv` calls it `doubt`."""
    errors: tuple[PossibleError, ...] = ()
    """The most probable error of each kind that the scan can have, by descending probability."""

    @property
    def reason(self) -> str:
        """A description of the most probable error, or "" for a scan without detections."""
        return self.errors[0].reason if self.errors else ""


def compute_uncertainty(result: ScanResult) -> Uncertainty:
    """Estimates the probability that at least one of the pre-annotations from `result` is wrong or missing.

    An annotation adds most to training where the model is wrong. That is most likely where a score is near the
    threshold, or where several classes compete for one object.
    """
    objects = result.class_agnostic_nms()
    if not len(objects):
        return Uncertainty(value=0.0)

    # The probability that a box is an object is assumed to be 0.5 at the threshold.
    threshold = np.clip(result.threshold, _EPSILON, 1 - _EPSILON)
    scores = np.clip(objects.scores, _EPSILON, 1 - _EPSILON)
    object_probability = 1 / (1 + (threshold / (1 - threshold) * (1 - scores) / scores) ** 2)

    overlaps = pairwise_iou(objects.boxes_xyxy, result.boxes_xyxy) > MERGE_IOU  # [objects, detections]
    has_other_class = objects.labels[:, None] != result.labels
    competing_scores = (overlaps & has_other_class) * result.scores
    class_probability = scores**2 / (scores**2 + (competing_scores**2).sum(axis=1))

    is_alarm = objects.scores >= result.threshold
    error_probability = np.where(is_alarm, 1 - object_probability * class_probability, object_probability)

    alarm_iou = pairwise_iou(objects.boxes_xyxy, objects.boxes_xyxy[is_alarm]).max(axis=1, initial=0)
    probabilities_by_kind = {
        MISSED_OBJECT: (~is_alarm & (alarm_iou <= _MAX_MISS_IOU)) * object_probability,
        FALSE_ALARM: is_alarm * (1 - object_probability),
        WRONG_CLASS: is_alarm * object_probability * (1 - class_probability),
    }
    errors = []
    for kind, probabilities in probabilities_by_kind.items():
        index = int(probabilities.argmax())
        if probabilities[index] == 0:
            continue
        description = {
            MISSED_OBJECT: "has no box, and may be an object",
            FALSE_ALARM: "may be nothing",
            WRONG_CLASS: f"may be {result.classes[result.labels[competing_scores[index].argmax()]]}",
        }[kind]
        box_xyxy = objects.boxes_xyxy[index]
        score = float(objects.scores[index])
        class_name = result.classes[objects.labels[index]]
        reason = f"{class_name} {score:.2f} {description}, at {np.rint(box_xyxy).astype(int).tolist()}"
        errors.append(PossibleError(kind, float(probabilities[index]), box_xyxy, score, reason))
    errors.sort(key=lambda error: -error.probability)
    return Uncertainty(value=float(1 - np.prod(1 - error_probability)), errors=tuple(errors))
