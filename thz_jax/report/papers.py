"""The results that the papers publish, and the tables and sections of a report that compare with them."""

import math
from typing import Any, Literal

from tfds_thz.classes import CLASSES
from thz_jax.evaluation.evaluator import NO_NMS_GRID_NOTE, EvaluationResult
from thz_jax.metrics.threshold_grid import GRID_THRESHOLDS, ThresholdGrid
from thz_jax.report import charts
from thz_jax.report.glossary import AP_DEFINITIONS, METRIC_COLUMN, METRIC_TITLES
from thz_jax.report.page import Figure, Section, Table, make_class_cells

# Fractions on the papers' test split. Each is the best value that either paper reports for a RetinaNet.
PUBLISHED_CLASS_AP = dict(
    zip(CLASSES, (0.8205, 0.8856, 0.6667, 0.0, 0.3716, 0.6486, 0.8505, 0.6875, 0.7087, 0.6517, 0.3434), strict=True)
)
PUBLISHED_METRICS = {
    "map": 0.6032,
    "map_without_md": 0.6635,
    "single_class_ap": 0.6963,
    "detection_rate": 0.9146,
    "false_alarm_rate": 0.0127,
}
_THRESHOLD_TITLES = {"iou": "IoU", "score": "score"}


def _is_papers_test_split(result: EvaluationResult) -> bool:
    return result.split_kind == "papers" and result.predictions.split == "test"


def has_published_class_ap(result: EvaluationResult) -> bool:
    """Returns True if `result` is on the papers' test split and the papers report an AP for each of its classes."""
    return _is_papers_test_split(result) and set(result.classes) <= set(PUBLISHED_CLASS_AP)


def build_headline_table(result: EvaluationResult) -> Table:
    """Returns the table of overall metrics. On the papers' test split it has a column of their results."""
    estimates = result.metrics.estimates
    if len(result.classes) > 1:
        published = PUBLISHED_METRICS
    else:
        published = {"single_class_ap": PUBLISHED_METRICS["single_class_ap"]}
    rows: list[list[Any]] = [
        [title, estimates[name], published.get(name, math.nan)]
        for name, title in METRIC_TITLES.items()
        if name in estimates
    ]
    rows += [[f"COCO {name.upper()}", value, math.nan] for name, value in result.coco_ap.items()]
    if _is_papers_test_split(result):
        return Table("headline", (METRIC_COLUMN, "measured", "papers"), rows)
    return Table("headline", (METRIC_COLUMN, "measured"), [row[:-1] for row in rows])


def build_class_table(result: EvaluationResult) -> Table:
    """Returns the table of AP by class. On the papers' test split it has a column of their results."""
    header = ["class", "objects", "AP"]
    rows: list[list[Any]] = [
        [cell, int(result.metrics.rankings[name].object_counts.sum()), result.metrics.class_ap[name]]
        for name, cell in make_class_cells(result.classes).items()
    ]
    if has_published_class_ap(result):
        header.append("papers")
        rows = [[*row, PUBLISHED_CLASS_AP[row[0]]] for row in rows]
    return Table("classes", header, rows)


def build_headline_section(result: EvaluationResult) -> Section:
    """Returns the section with the overall metrics and their definitions."""
    paragraphs = [
        AP_DEFINITIONS,
        "The papers report two more rates, at a score threshold of 0.5. DR (detection rate) is the fraction of all "
        "scans that either have an alarm on an object, or are clean and have no alarm. FAR (false alarm rate) is the "
        "fraction of all scans with an alarm that matches no object. COCO AP is averaged over IoU thresholds from 0.5 "
        "to 0.95.",
    ]
    if "map_without_md" in result.metrics.estimates:
        paragraphs.append(
            "mAP is also reported excluding the class metal dagger (MD), because the papers' test split contains only "
            "one such object."
        )
    return Section("Benchmark metrics", paragraphs, [build_headline_table(result)])


def build_threshold_grid_table(grid: ThresholdGrid) -> Table:
    """Returns DR and FAR at every point of `grid`. Thresholds are strings, since float cells are scaled to percent."""
    rows = [
        (str(point.nms), str(point.iou), str(point.score), point.detection_rate, point.false_alarm_rate)
        for point in grid.points
    ]
    return Table("sweep", ("NMS", "IoU", "score", "DR", "FAR"), rows)


def build_threshold_grid_section(result: EvaluationResult) -> Section:
    """Returns the section that reproduces the mining paper's grid search over three thresholds."""
    paragraphs = [
        "The paper on hard example mining runs a grid search over three thresholds: the score, the IoU at which a "
        "detection matches an object, and the IoU for non-maximum suppression (NMS). This section reproduces that "
        "search. It does not affect the operating point above."
    ]
    if result.predictions.candidates is None:
        paragraphs.append(NO_NMS_GRID_NOTE)
    paragraphs.append(_describe_selected_thresholds(result))

    grid = result.threshold_grid
    min_far_points = grid.select_min_far_per_nms()
    figures = [
        _plot_grid_slice(grid, f"sweep_nms_{point.nms}", point.nms, line_threshold="iou") for point in min_far_points
    ]
    if min_far_points:
        selected_point = result.paper_rule_point or min_far_points[0]
        figures.append(_plot_grid_slice(grid, "sweep_iou", selected_point.nms, line_threshold="score"))
    if len(min_far_points) > 1:
        nms_thresholds = [point.nms for point in min_far_points]
        series = {
            "DR": (nms_thresholds, [point.detection_rate for point in min_far_points]),
            "FAR": (nms_thresholds, [point.false_alarm_rate for point in min_far_points]),
        }
        chart = charts.plot_lines(series, "NMS threshold", "%", x_scale=1, marker=".")
        figures.append(Figure("sweep_least_far", chart, "The lowest FAR at each NMS threshold, and its DR."))
    return Section("Threshold grid search", paragraphs, figures=figures)


def _describe_selected_thresholds(result: EvaluationResult) -> str:
    rule = f"Subject to FAR ≤ {100 * result.max_far:g}% on {result.paper_rule_split}, the paper's selection rule"
    point = result.paper_rule_point
    if not point:
        return f"{rule} finds no thresholds."
    text = (
        f"{rule} selects NMS {point.nms}, IoU {point.iou} and score {point.score}, which here give "
        f"DR {100 * point.detection_rate:.1f} and FAR {100 * point.false_alarm_rate:.1f}."
    )
    if not result.predictions.calibration.sweep or result.predictions.is_calibration_set:
        text += " They were selected on these same scans, so both rates are optimistically biased."
    return text


def _plot_grid_slice(grid: ThresholdGrid, name: str, nms: float, line_threshold: Literal["iou", "score"]) -> Figure:
    """Plots DR against FAR at one NMS threshold, with a line for each value of `line_threshold`."""
    series = {}
    for value in GRID_THRESHOLDS:
        thresholds: dict[str, float] = {"nms": nms, line_threshold: value}
        points = grid.filter_points(**thresholds)
        series[str(value)] = [point.false_alarm_rate for point in points], [point.detection_rate for point in points]
    legend_title = f"{_THRESHOLD_TITLES[line_threshold]} threshold"
    chart = charts.plot_lines(series, "FAR, %", "DR, %", legend_title=legend_title, sequential_colours=True, marker=".")
    varied_title = _THRESHOLD_TITLES["score" if line_threshold == "iou" else "iou"]
    return Figure(name, chart, f"NMS {nms}: along each line, the {varied_title} threshold goes from 0.1 to 0.9.")
