"""Hard example mining (HEM): selects the scans and regions of the next round from losses and detections."""

import math
from collections.abc import Sequence

import numpy as np

from tfds_thz.records import ScanRecord
from thz_jax.data.sampling import CropSample, make_box_samples
from thz_jax.metrics.detections import Detections, pairwise_iou
from thz_jax.metrics.error_analysis import BACKGROUND_IOU
from thz_jax.metrics.voc import MATCH_IOU

_MAX_FALSE_ALARMS_PER_SCAN = 3
_HARD_REGIONS_PER_SCAN = 0.6
_MISS_SCORE_THRESHOLD = 0.5


def count_hard_scans(scan_count: int, ratio: float) -> int:
    """Returns `ceil(scan_count * ratio)`, ignoring floating-point error such as that of 100 × 0.07 > 7."""
    return math.ceil(round(scan_count * ratio, 9))


def sample_scan_indices(scan_count: int, fraction: float) -> list[int]:
    """Returns the sorted indices of the scans to rank. The seed is fixed, so that rounds have comparable losses."""
    permutation = np.random.default_rng(0).permutation(scan_count)
    return sorted(permutation[: count_hard_scans(scan_count, fraction)].tolist())


def rank_scans(scan_ids: Sequence[str], losses: Sequence[float]) -> list[int]:
    """Returns the indices that sort `losses` in descending order. Ties are broken by scan id."""
    return sorted(range(len(scan_ids)), key=lambda index: (-losses[index], scan_ids[index]))


def insert_unranked_scans(ranking: Sequence[int], scan_count: int) -> list[int]:
    """Inserts the indices that are missing from `ranking` in its middle, where they are neither hard nor easy."""
    middle = (len(ranking) + 1) // 2
    unranked_indices = sorted(set(range(scan_count)).difference(ranking))
    return [*ranking[:middle], *unranked_indices, *ranking[middle:]]


def build_mined_indices(ranking: Sequence[int], ratio: float, exchange: bool) -> list[int]:
    """Returns the sorted scan indices of the next round's training set, the paper's Data_T.

    Args:
      ranking: all scan indices, hardest first.
      ratio: the fraction of scans that are hard. These occur twice.
      exchange: drop an equal number of the easiest scans (HEM_E).
    """
    hard_count = count_hard_scans(len(ranking), ratio)
    kept_indices = ranking[: len(ranking) - hard_count] if exchange else ranking
    return sorted([*kept_indices, *ranking[:hard_count]])


def find_error_regions(
    scan_index: int, record: ScanRecord, detections: Detections, only_if_empty: bool = False
) -> list[tuple[float, CropSample]]:
    """Returns the false alarms and missed objects of one scan, as (severity in (0, 1], crop) pairs.

    A false alarm's severity is its score. An object's is 0.5 minus the score of its best matching detection.

    Args:
      scan_index: the scan's index in the train split.
      record: the scan's annotations.
      detections: the model's detections, in scan pixels.
      only_if_empty: mine false alarms only if the subject carries nothing. Otherwise a detection may be on an
        unannotated item, and training against it would make the network miss such items.
    """
    detections = detections.class_agnostic_nms()
    iou = pairwise_iou(detections.boxes_xyxy, record.boxes_xyxy)
    max_false_alarms = 0 if only_if_empty and not record.is_empty else _MAX_FALSE_ALARMS_PER_SCAN
    is_background = iou.max(axis=1, initial=0) < BACKGROUND_IOU
    false_alarms = detections.take(is_background).take(slice(max_false_alarms))
    best_match_scores = ((iou >= MATCH_IOU) * detections.scores[:, None]).max(axis=0, initial=0)
    severities = np.concatenate([false_alarms.scores, _MISS_SCORE_THRESHOLD - best_match_scores]).tolist()
    crops = make_box_samples(scan_index, np.vstack([false_alarms.boxes_xyxy, record.boxes_xyxy]), record.size_hw)
    return [(severity, crop) for severity, crop in zip(severities, crops, strict=True) if severity > 0]


def select_hard_regions(error_regions: Sequence[tuple[float, CropSample]], scan_count: int) -> list[CropSample]:
    """Returns the most severe of `error_regions`, which were found on `scan_count` scans."""
    max_regions = math.ceil(scan_count * _HARD_REGIONS_PER_SCAN)
    return [crop for _, crop in sorted(error_regions, reverse=True)[:max_regions]]


def is_loss_improving(mean_losses: Sequence[float], patience: int) -> bool:
    """Returns True if one of the last `patience` mean losses is lower than all earlier ones."""
    rounds_since_best = len(mean_losses) - 1 - int(np.argmin(mean_losses))
    return rounds_since_best < patience
