"""Upgrades the calibration that model files of formats 1 and 2 store."""

from typing import Any

# The grid point that the stored scores correspond to: the NMS and match IoU at which they were computed, and the
# grid's highest score threshold. They describe stored files, so they do not follow the current defaults.
_GRID_POINT_THRESHOLDS = (0.5, 0.5, 0.9)


def add_threat_scan_count(calibration: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy of a stored calibration with `threat_scans`, which these formats do not have.

    `hit_scores` omits the threat scans without a hit, so its length is only a lower bound. The exact count follows
    from the threshold grid, whose detection rate is (hits + clean scans without an alarm) / (threat + clean scans).
    """
    hit_scores = calibration.get("hit_scores", ())
    alarm_scores = calibration.get("alarm_scores", ())
    clean_count = calibration.get("clean_scans", 0)
    grid_points = calibration["sweep"]["points"] if calibration.get("sweep") else ()

    threat_count = len(hit_scores)
    for nms_iou, match_iou, score_threshold, detection_rate, _ in grid_points:
        if (nms_iou, match_iou, score_threshold) == _GRID_POINT_THRESHOLDS and detection_rate:
            hit_count = sum(score >= score_threshold for score in hit_scores)
            false_alarm_count = sum(score >= score_threshold for score in alarm_scores)
            scan_count = round((hit_count + clean_count - false_alarm_count) / detection_rate)
            threat_count = max(threat_count, scan_count - clean_count)
    return calibration | {"threat_scans": threat_count}
