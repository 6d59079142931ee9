"""Error analysis at an operating point: recall by attribute, a confusion matrix, misses and false alarms."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tfds_thz.records import ScanRecord
from thz_jax.metrics.detections import Detections, box_areas, pairwise_iou
from thz_jax.metrics.person_level import anonymize_subjects
from thz_jax.metrics.voc import MATCH_IOU, match_detections

BACKGROUND_IOU = 0.1
"""A box whose IoU with every object is below this is on background."""
ERROR_TYPES = ("right", "wrong class", "poor box", "false alarm", "miss")
"""Keys of metrics.json: true positive, classification error, localization error, background error, false negative."""
BODY_ZONES = ("arms", "body", "legs")
_ORIENTATION_BY_LETTER = {"F": "parallel", "V": "perpendicular", "L": "side", "R": "side"}
_AREA_BIN_EDGES_PX = (900, 1600, 2500, 3600)
_AREA_BIN_NAMES = ("under 900", "900–1600", "1600–2500", "2500–3600", "3600 and over")


class Recall(NamedTuple):
    """The numbers of detected objects and of all objects in a group. The field names are keys of metrics.json."""

    found: int
    objects: int


class ErrorCase(NamedTuple):
    """A missed object, with the top score of any box that matches it, or a false alarm with its score."""

    score: float
    scan_index: int
    box_xyxy: np.ndarray
    label: int


@dataclass(frozen=True)
class ErrorAnalysis:
    recall: dict[str, dict[str, Recall]]
    """By attribute, then by group. An object is omitted from an attribute whose value is unknown for it."""
    confusion: np.ndarray
    """int [true class, predicted class], with background last on both axes."""
    error_counts: dict[str, int]
    """By the entries of `ERROR_TYPES`."""
    misses: list[ErrorCase]
    """By ascending score."""
    false_alarms: list[ErrorCase]
    """By descending score."""


def get_body_zone(box_xyxy: np.ndarray, record: ScanRecord) -> str:
    """Returns the entry of `BODY_ZONES` that contains the centre of `box_xyxy` [4].

    The position is relative to the person's box, or to the whole scan if no person is annotated.
    """
    height, width = record.size_hw
    person_xyxy = np.array([0, 0, width, height]) if record.person_xyxy is None else record.person_xyxy
    centre_xy = (box_xyxy[:2] + box_xyxy[2:]) / 2
    relative_x, relative_y = (centre_xy - person_xyxy[:2]) / (person_xyxy[2:] - person_xyxy[:2])
    if relative_y > 0.58:
        return "legs"
    torso_half_width = 0.25 if relative_y < 0.3 else 0.4
    return "arms" if abs(relative_x - 0.5) > torso_half_width else "body"


def get_orientation(class_name: str, record: ScanRecord) -> str:
    """Returns the orientation that the scan's name states for an object of `class_name`, or "" if it is ambiguous.

    If the name lists one item and the scan has one object, that item is used whatever its class.
    """
    items = record.name.items
    has_single_object = len(items) == len(record.labels) == 1
    orientations = {
        _ORIENTATION_BY_LETTER.get(letter, "")
        for item_name, letter in items
        if item_name == class_name or has_single_object
    }
    return orientations.pop() if len(orientations) == 1 else ""


def analyze_errors(
    records: Sequence[ScanRecord], detections: Sequence[Detections], classes: Sequence[str], threshold: float
) -> ErrorAnalysis:
    """Classifies each alarm and each object. An object is detected if an alarm of any class matches it.

    Args:
      records: the scans with their ground truth.
      detections: one entry for each record, after class-agnostic NMS.
      classes: the class names in label order.
      threshold: the minimum score of an alarm.
    """
    background_label = len(classes)
    confusion = np.zeros((len(classes) + 1, len(classes) + 1), int)
    error_counts = dict.fromkeys(ERROR_TYPES, 0)
    pseudonyms = anonymize_subjects(records)
    detected_flags: dict[str, dict[str, list[bool]]] = {
        "class": {name: [] for name in classes},
        "zone": {name: [] for name in BODY_ZONES},
        "orientation": {name: [] for name in _ORIENTATION_BY_LETTER.values()},
        "size": {name: [] for name in _AREA_BIN_NAMES},
        "view": {"front": [], "back": []},
        "subject": {pseudonym: [] for pseudonym in pseudonyms.values()},
    }
    misses = []
    false_alarms = []
    for scan_index, (record, scan_detections) in enumerate(zip(records, detections, strict=True)):
        # Detections are sorted by score, so the alarms are a prefix, and their indices are valid for `ious`.
        alarms = scan_detections.take(scan_detections.scores >= threshold)
        ious = pairwise_iou(scan_detections.boxes_xyxy, record.boxes_xyxy)
        matched_indices, is_counted = match_detections(record, alarms, by_class=False)

        for alarm_index in np.flatnonzero(is_counted):
            predicted_label = alarms.labels[alarm_index]
            object_index = matched_indices[alarm_index]
            true_label = record.labels[object_index] if object_index >= 0 else background_label
            confusion[true_label, predicted_label] += 1
            if true_label != background_label:
                error_counts["right" if true_label == predicted_label else "wrong class"] += 1
            elif ious[alarm_index].max(initial=0) >= BACKGROUND_IOU:
                error_counts["poor box"] += 1
            else:
                error_counts["false alarm"] += 1
                false_alarms.append(
                    ErrorCase(alarms.scores[alarm_index], scan_index, alarms.boxes_xyxy[alarm_index], predicted_label)
                )

        for object_index in np.flatnonzero(~record.difficult):
            box_xyxy = record.boxes_xyxy[object_index]
            label = record.labels[object_index]
            is_detected = bool(object_index in matched_indices)
            if not is_detected:
                confusion[label, background_label] += 1
                error_counts["miss"] += 1
                max_score = scan_detections.scores[ious[:, object_index] >= MATCH_IOU].max(initial=0)
                misses.append(ErrorCase(max_score, scan_index, box_xyxy, label))
            group_by_attribute = {
                "class": classes[label],
                "zone": get_body_zone(box_xyxy, record),
                "orientation": get_orientation(classes[label], record),
                "size": _AREA_BIN_NAMES[np.searchsorted(_AREA_BIN_EDGES_PX, box_areas(box_xyxy[None])[0], "right")],
                "view": record.name.view,
                "subject": pseudonyms.get(record.name.subject),
            }
            for attribute, group in group_by_attribute.items():
                if group:
                    detected_flags[attribute][group].append(is_detected)

    recall = {
        attribute: {group: Recall(sum(flags), len(flags)) for group, flags in flags_by_group.items() if flags}
        for attribute, flags_by_group in detected_flags.items()
    }
    return ErrorAnalysis(
        recall=recall,
        confusion=confusion,
        error_counts=error_counts,
        misses=sorted(misses, key=lambda case: case.score),
        false_alarms=sorted(false_alarms, key=lambda case: -case.score),
    )
