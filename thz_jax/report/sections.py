"""Builds an evaluation's `report.html`. This module has no access to pixels, so the page is safe to share."""

from typing import Any

import numpy as np

from tfds_thz.splits.assignment import ALL_SPLITS, describe_split
from thz_jax.evaluation.evaluator import EvaluationResult
from thz_jax.metrics.bootstrap import estimate_rate
from thz_jax.metrics.detections import box_areas
from thz_jax.metrics.image_level import get_pfa_scan_kind
from thz_jax.report import charts, papers
from thz_jax.report.carriers import build_carrier_sections
from thz_jax.report.fine_tuning import StartComparison
from thz_jax.report.glossary import PD_PFA_DEFINITIONS, UNITS_NOTE, format_split_name, select_tiles
from thz_jax.report.history import RunHistory, build_training_section
from thz_jax.report.page import DisplayText, Figure, Page, Section, Table, make_class_cells
from thz_jax.report.summary import build_summary

_MULTI_VIEW_ROW_TITLES = {"view": "each view alone", "person": "both views"}
_ERROR_TYPE_TITLES = {"right": "correct", "wrong class": "classification error", "poor box": "localization error"}


def build_report_page(result: EvaluationResult, history: RunHistory, comparison: StartComparison | None = None) -> Page:
    """Returns the report of one evaluation, with training curves if `history` has rows, and `comparison` if given."""
    sections = [
        *([comparison.build_section()] if comparison else []),
        *_build_person_level_sections(result),
        _build_image_level_section(result),
        _build_recall_section(result),
        _build_error_types_section(result),
        papers.build_headline_section(result),
        _build_class_section(result),
        papers.build_threshold_grid_section(result),
        _build_object_sizes_section(result),
    ]
    if history.rows:
        sections.append(build_training_section(history))
    return Page(
        title=f"Evaluation of {result.predictions.name} on {format_split_name(result.predictions.split)}",
        description=f"{_describe_scans(result)} {UNITS_NOTE}",
        sections=sections,
        summary=[*build_summary(result), *([comparison.describe_outcome()] if comparison else [])],
        tiles=select_tiles(result.metrics.estimates | result.operating_point_rates),
    )


def _describe_scans(result: EvaluationResult) -> str:
    predictions = result.predictions
    noun = "scans" if predictions.split == ALL_SPLITS else f"{predictions.split} scans"
    text = (
        f"{len(predictions.records)} {noun} with {result.object_count} objects. "
        f"{describe_split(result.split_kind, predictions.split)}"
    )
    if predictions.seen_scan_count is None:
        return text
    return f"{text} Scans seen in training: {predictions.seen_scan_count}. Inference ran in {predictions.precision}."


def _build_person_level_sections(result: EvaluationResult) -> list[Section]:
    outcomes = result.metrics.person_outcomes
    if not outcomes.is_threat.any():
        return []
    scan_count = len(result.predictions.records)
    excluded_count = scan_count - sum(map(len, result.predictions.screenings))
    note = ""
    if excluded_count:
        note = (
            "Only complete screenings are counted, because the item may be visible only in a missing view. That "
            f"excludes {excluded_count} of the {scan_count} scans, which have another view in a different split or in "
            "the training data. Held-out subjects have all their views in one split."
        )
    return build_carrier_sections(
        outcomes,
        estimates=result.metrics.estimates | result.operating_point_rates,
        caught_counts=result.caught_counts,
        roc_curves={"": outcomes.compute_roc_curve()},
        note=note,
    )


def _build_image_level_section(result: EvaluationResult) -> Section:
    rates = result.operating_point_rates
    outcomes = result.metrics.empty_scan_outcomes
    scan_kind = get_pfa_scan_kind(result.predictions.records)
    paragraphs = [
        PD_PFA_DEFINITIONS,
        "Lowering the score threshold raises both Pd and Pfa. The threshold in use is the operating point: "
        f"an alarm is a detection with {result.operating_point}.",
    ]

    rows: list[list[Any]] = [
        ["with an object (Pd)", outcomes.trial_counts["pd"], rates["pd"]],
        [f"{scan_kind} (Pfa)", outcomes.trial_counts["pfa"], rates["pfa"]],
    ]
    if outcomes.trial_counts != result.metrics.outcomes.trial_counts:
        title = DisplayText("clean, carriers' too", "clean, including carriers' scans")
        rows.append([title, result.metrics.outcomes.trial_counts["pfa"], rates["pfa_clean"]])
    tables = [Table("operating_point", ("scans", "count", "with an alarm"), rows)]

    multi_view = result.multi_view_rates
    if multi_view.screening_count:
        rows = [
            [title, multi_view.estimates[f"{level}_pd"], multi_view.estimates[f"{level}_pfa"]]
            for level, title in _MULTI_VIEW_ROW_TITLES.items()
        ]
        caption = (
            f"{multi_view.screening_count} screenings: {multi_view.threat_count} with an object, "
            f"{multi_view.empty_count} {scan_kind}"
        )
        tables.append(Table("people", ("verdict from", "Pd", "Pfa"), rows, caption))
        paragraphs.append(
            "The second table shows the effect of combining the views of complete screenings. Pd counts only alarms "
            "that match an annotation."
        )

    chart = charts.plot_roc_curves(
        {"": outcomes.compute_roc_curve()},
        negative_count=outcomes.trial_counts["pfa"],
        operating_point=(rates["pfa"].value, rates["pd"].value),
    )
    figure = Figure("pd_pfa", chart, "Scan-level ROC curve. The dot is the operating point.")
    return Section("Threats detected and false alarms", paragraphs, tables, [figure])


def _build_recall_section(result: EvaluationResult) -> Section:
    recall = result.error_analysis.recall
    class_cells = make_class_cells(result.classes)
    tables = []
    for attribute, recall_by_group in recall.items():
        if not recall_by_group:
            continue
        header = (
            "size, px²" if attribute == "size" else attribute,
            DisplayText("found", "detected"),
            "objects",
            "recall",
        )
        rows = [
            [class_cells[group] if attribute == "class" else group, *counts, estimate_rate(*counts)]
            for group, counts in recall_by_group.items()
        ]
        tables.append(Table(f"recall_by_{attribute}", header, rows))

    text = (
        "Recall is the fraction of objects that are detected. An object is detected if an alarm of any class has an "
        "IoU (intersection over union) of at least 0.5 with it. The zone is its position on the body. Subjects are "
        "numbered in the order of their names."
    )
    if oriented_count := sum(object_count for _, object_count in recall["orientation"].values()):
        text += f" The file names give an orientation for {oriented_count} of the {result.object_count} objects."

    counts_by_size = recall["size"].values()
    chart = charts.plot_bars(
        names=list(recall["size"]),
        values=[100 * detected_count / object_count for detected_count, object_count in counts_by_size],
        bar_labels=[f"{detected_count} of {object_count}" for detected_count, object_count in counts_by_size],
        x_label="recall, %",
    )
    return Section("Recall by group", [text], tables, [Figure("recall_by_size", chart, "Recall by box area in px².")])


def _build_error_types_section(result: EvaluationResult) -> Section:
    analysis = result.error_analysis
    row_titles = [*make_class_cells(result.classes).values(), "background"]
    confusion_rows = [
        [title, *(count or "" for count in counts)]
        for title, counts in zip(row_titles, analysis.confusion.tolist(), strict=True)
    ]
    text = (
        "Each alarm is one of: correct; a classification error (it matches an object of another class); a localization "
        "error (0.1 ≤ IoU < 0.5 with an object); a false alarm on no annotated object. A miss is an undetected object."
    )
    error_rows = [
        [DisplayText(error_type, _ERROR_TYPE_TITLES.get(error_type, error_type)), count]
        for error_type, count in analysis.error_counts.items()
    ]
    tables = [
        Table("errors", ("outcome", "count"), error_rows),
        Table("confusion", ("true \\ detected", *result.classes, "background"), confusion_rows, is_matrix=True),
    ]
    return Section("Error types", [text], tables)


def _build_class_section(result: EvaluationResult) -> Section:
    table = papers.build_class_table(result)
    rankings = result.metrics.rankings
    present_classes = [
        cell for name, cell in make_class_cells(result.classes).items() if rankings[name].object_counts.any()
    ]
    if not present_classes:
        return Section("Classes", tables=[table])

    ap_series = {result.predictions.name: [result.metrics.class_ap[name].value for name in present_classes]}
    if papers.has_published_class_ap(result):
        ap_series["papers' best"] = [papers.PUBLISHED_CLASS_AP[name] for name in present_classes]
    radar_chart = charts.plot_radar([name.display for name in present_classes], ap_series)

    pr_curves = {}
    for name in present_classes:
        recall, precision = rankings[name].compute_pr_curve()
        # Extend each curve to both axes.
        pr_curves[name.display] = np.r_[0, recall, recall.max(initial=0)], np.r_[precision.max(initial=0), precision, 0]
    pr_chart = charts.plot_lines(pr_curves, "recall, %", "precision, %", drawstyle="steps-pre")

    figures = [
        Figure("radar", radar_chart, "AP by class."),
        Figure("precision_recall", pr_chart, "Precision-recall curves. The area under a curve is the class's AP."),
    ]
    return Section("Classes", tables=[table], figures=figures)


def _build_object_sizes_section(result: EvaluationResult) -> Section:
    records = result.predictions.records
    labels = np.concatenate([record.labels for record in records])
    areas = np.concatenate([box_areas(record.boxes_xyxy) for record in records])
    rows = []
    for label, class_cell in enumerate(make_class_cells(result.classes).values()):
        class_areas = areas[labels == label]
        if len(class_areas):
            rows.append((class_cell, len(class_areas), round(float(class_areas.mean()))))
    table = Table("class_sizes", ("class", "objects", "mean area, px²"), rows)
    chart = charts.plot_bars(
        names=[class_cell.display for class_cell, _, _ in rows],
        values=[mean_area for _, _, mean_area in rows],
        bar_labels=[f"n = {object_count}" for _, object_count, _ in rows],
        x_label="mean area, px²",
    )
    figure = Figure("class_sizes", chart, "Mean box area and object count by class.")
    return Section("Object sizes", tables=[table], figures=[figure])
