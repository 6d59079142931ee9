"""Writes the results of a cross-validation. The report shows no scan and names no subject."""

import math

from tfds_thz.files.atomic import format_json
from tfds_thz.files.output import OutputDirectory
from thz_jax.evaluation.detections_file import DETECTIONS_FILE
from thz_jax.experiments.crossval import POOLED_METRICS, CrossValidationResult
from thz_jax.metrics.aggregate import HEADLINE_METRICS
from thz_jax.metrics.image_level import get_pfa_scan_kind
from thz_jax.report import charts, glossary
from thz_jax.report.carriers import build_carrier_sections
from thz_jax.report.page import Figure, Page, Section, Table, make_class_cells
from thz_jax.report.results import METRICS_FILE, REPORT_FILE, save_detections

_METRIC_TITLES = glossary.METRIC_TITLES | glossary.OPERATING_POINT_TITLES
_PRINTED_TABLES = ("pooled", "folds")
_SUMMARY_TEMPLATES = {
    "caught_at_2pct": (
        "At a threshold that stops at most 2% of the held-out people who carry nothing, the detector catches {:.1%} of "
        "the carriers."
    ),
    "pd": "At its own threshold, the detector finds an object in {:.1%} of the held-out scans that contain one.",
    "pfa": "It raises an alarm on {:.1%} of the empty held-out scans.",
}


def save_crossval_report(output: OutputDirectory, result: CrossValidationResult) -> str:
    """Writes metrics.json, report.html and each seed's out-of-fold detections. Returns a summary for the terminal."""
    for index, (seed, pooled) in enumerate(result.pooled_by_seed.items()):
        file_name = DETECTIONS_FILE if index == 0 else f"detections_seed_{seed}.json"
        save_detections(output, pooled.records, pooled.detections, file_name)
    page = Page(
        title=f"Cross-validation by {result.grouped_by}",
        description=_describe_folds(result),
        sections=[
            *_build_person_level_sections(result),
            _build_pooled_section(result),
            _build_fold_section(result),
            *([_build_subject_section(result)] if result.grouped_by == "subject" else []),
            _build_class_section(result),
        ],
        summary=_build_summary(result),
        tiles=glossary.select_tiles(result.metrics),
    )
    report_path = page.save(output, REPORT_FILE)
    output.write(METRICS_FILE, format_json(result.to_json()))
    blocks = [
        f"\n{page.description}",
        *(table.to_text() for table in page.tables if table.name in _PRINTED_TABLES),
        "\n".join([*page.summary, f"Report: {report_path}"]),
    ]
    return "\n\n".join(blocks)


def _describe_folds(result: CrossValidationResult) -> str:
    seed_count = len(result.pooled_by_seed)
    groups = f"{result.grouped_by}s"
    if seed_count > 1:
        intervals = f"The 95% confidence intervals cover the variance over {groups} and over the {seed_count} seeds."
    else:
        intervals = f"With one seed, the 95% confidence intervals cover only the variance over {groups}."
    return (
        f"{result.group_count} {groups} in {len(result.first_seed_folds)} folds, with "
        f"{len(result.first_seed.records)} scans and {result.first_seed.metrics.object_count} objects. Each fold is "
        f"evaluated with a model that was trained and calibrated without its {groups}. Metrics are in percent. "
        f"{intervals}"
    )


def _build_summary(result: CrossValidationResult) -> list[str]:
    paragraphs = [result.bias_note] if result.bias_note else []
    for name, template in _SUMMARY_TEMPLATES.items():
        estimate = result.metrics[name]
        if not math.isnan(estimate.value):
            paragraphs.append(f"{template.format(estimate.value)} {glossary.format_interval_sentence(estimate)}")
    subject_pds = [rates["pd"].value for rates in result.metrics_by_subject.values()]
    defined_pds = [pd for pd in subject_pds if not math.isnan(pd)]
    if defined_pds and result.grouped_by == "subject":
        paragraphs.append(f"Across subjects, Pd ranges from {min(defined_pds):.1%} to {max(defined_pds):.1%}.")
    if get_pfa_scan_kind(result.first_seed.records) == "clean":
        paragraphs.append(glossary.NO_EMPTY_SCANS_NOTE)
    if result.sample_size_note:
        paragraphs.append(result.sample_size_note)
    return paragraphs


def _build_person_level_sections(result: CrossValidationResult) -> list[Section]:
    outcomes = result.first_seed.metrics.person_outcomes
    if not outcomes.is_threat.any():
        return []
    roc_curves = {
        f"seed {seed}": pooled.person_margins.compute_roc_curve() for seed, pooled in result.pooled_by_seed.items()
    }
    note = ""
    if len(result.pooled_by_seed) > 1 and any(result.caught_counts.values()):
        note = "The counts by item and body region are those of the first seed."
    return build_carrier_sections(outcomes, result.metrics, result.caught_counts, roc_curves, note)


def _build_pooled_section(result: CrossValidationResult) -> Section:
    # A single seed's column would repeat the pooled one.
    seed_columns = result.pooled_by_seed if len(result.pooled_by_seed) > 1 else {}
    header = (glossary.METRIC_COLUMN, "pooled", "mean of the folds", *(f"seed {seed}" for seed in seed_columns))
    rows = [
        [
            _METRIC_TITLES[name],
            result.metrics[name],
            result.mean_of_folds[name],
            *(pooled.values[name] for pooled in seed_columns.values()),
        ]
        for name in POOLED_METRICS
    ]
    chart = charts.plot_roc_curves(
        {f"seed {seed}": pooled.scan_margins.compute_roc_curve() for seed, pooled in result.pooled_by_seed.items()},
        negative_count=result.first_seed.scan_margins.trial_counts["pfa"],
        operating_point=(result.metrics["pfa"].value, result.metrics["pd"].value),
    )
    caption = "ROC curve from shifting all folds' thresholds by the same offset. The dot is the operating point."
    return Section(
        "Pooled over the folds",
        paragraphs=[glossary.PD_PFA_DEFINITIONS, glossary.AP_DEFINITIONS],
        tables=[Table("pooled", header, rows)],
        figures=[Figure("pd_pfa", chart, caption)],
    )


def _build_fold_section(result: CrossValidationResult) -> Section:
    metrics = (*HEADLINE_METRICS, "pd", "pfa")
    header = ("fold", "seed", "people", "scans", *(_METRIC_TITLES[name] for name in metrics))
    rows = [
        [row["fold"], row["seed"], len(row["people"]), row["scans"], *(row[name] for name in metrics)]
        for row in result.fold_rows
    ]
    text = "The full report of each fold is in seed_N/fold_K/eval/test."
    return Section("By fold", [text], [Table("folds", header, rows)])


def _build_subject_section(result: CrossValidationResult) -> Section:
    fold_by_pseudonym = {pseudonym: row["fold"] for row in result.fold_rows for pseudonym in row["people"]}
    header = ("person", "fold", *glossary.OPERATING_POINT_TITLES.values())
    rows = [
        [pseudonym, fold_by_pseudonym[pseudonym], *(rates[name] for name in glossary.OPERATING_POINT_TITLES)]
        for pseudonym, rates in result.metrics_by_subject.items()
    ]
    text = (
        "Subjects are numbered in the order of their names. These intervals cover the variance over a subject's scans."
    )
    return Section("By subject", [text], [Table("people", header, rows)])


def _build_class_section(result: CrossValidationResult) -> Section:
    rankings = result.first_seed.metrics.rankings
    rows = [
        [cell, int(rankings[name].object_counts.sum()), result.class_ap[name]]
        for name, cell in make_class_cells(result.classes).items()
    ]
    return Section("Classes", tables=[Table("classes", ("class", "objects", "AP"), rows)])
