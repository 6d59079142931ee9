"""Writes a comparison of detectors on one split: first at their operating points, then over all thresholds."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator

from tfds_thz.classes import get_display_names
from tfds_thz.files.csv_io import format_csv
from tfds_thz.files.output import OutputDirectory
from tfds_thz.splits.assignment import describe_split
from thz_jax.experiments.comparison import Comparison, DiscordantPairs
from thz_jax.metrics.aggregate import HEADLINE_METRICS
from thz_jax.metrics.bootstrap import Estimate, average_estimates
from thz_jax.metrics.image_level import get_pfa_scan_kind
from thz_jax.metrics.operating_point import describe_subject_overlap
from thz_jax.report import charts, glossary
from thz_jax.report.page import (
    Difference,
    DisplayText,
    Figure,
    Page,
    Section,
    Table,
    format_cell,
    make_class_cells,
)

_PAGE_FILE = "comparison.html"
_LOST_THREATS_FILE = "lost.csv"
COMPARISON_FILES = (_PAGE_FILE, _LOST_THREATS_FILE)
_CORRECT_OUTCOME_TITLES = {
    "pd": DisplayText("threats found", "threats detected"),
    "pfa": DisplayText("empty scans passed", "empty scans without an alarm"),
    "caught": "carriers caught",
}
_DISCORDANT_PAIRS_TEMPLATES = {
    "pd": "Of the threats, {name} misses {lost} that {baseline} detects, and detects {gained} that {baseline} misses",
    "pfa": "Of the empty scans, {name} alarms on {lost} that {baseline} passes, and passes {gained} that it alarms on",
    "caught": (
        "Of the carriers, {name} misses {lost} that {baseline} catches, and catches {gained} that {baseline} misses"
    ),
}


def save_comparison_report(output: OutputDirectory, comparison: Comparison, split_kind: str) -> str:
    """Writes comparison.html, lost.csv, tables/ and figures/.

    Args:
      output: the output directory.
      comparison: the comparison to write.
      split_kind: the dataset's `split_kind`.

    Returns:
      A summary for the terminal.
    """
    split = comparison.baseline_run.predictions.split
    main_sections = [_build_operating_point_section(comparison), _build_headline_section(comparison)]
    page = Page(
        title=f"Comparison on {glossary.format_split_name(split)}",
        description=f"{describe_split(split_kind, split)} {glossary.UNITS_NOTE}",
        sections=[*main_sections, _build_class_section(comparison)],
        summary=[paragraph for paragraph in _generate_summary(comparison) if paragraph],
    )
    report_path = page.save(output, _PAGE_FILE)
    lost_threats_path = output.write(_LOST_THREATS_FILE, _format_lost_threats_csv(comparison))
    blocks = [
        page.description,
        *(section.tables[0].to_text() for section in main_sections),
        "\n".join(page.summary),
        f"Threats that {comparison.baseline} detects and another entry misses: {lost_threats_path}\n"
        f"Report: {report_path}",
    ]
    return "\n\n".join(block for block in blocks if block)


def _generate_summary(comparison: Comparison) -> Iterator[str]:
    """Yields the paragraphs of the summary, and "" for those that do not apply."""
    notes = [
        f"{name}: {note}" for name, runs in comparison.entries.items() for run in runs for note in run.predictions.notes
    ]
    yield from dict.fromkeys(notes)
    for name in comparison.entries:
        yield _describe_rates(comparison, name)
    for name in comparison.challengers:
        yield from _describe_changes(comparison, name)
        yield _describe_map_difference(comparison, name)
    for name, runs in comparison.entries.items():
        if any(run.predictions.is_calibration_set for run in runs):
            yield f"The threshold of {name} was calibrated on these same scans, so its rates are optimistically biased."
    if get_pfa_scan_kind(comparison.baseline_run.predictions.records) == "clean":
        yield glossary.NO_EMPTY_SCANS_NOTE


def _describe_rates(comparison: Comparison, name: str) -> str:
    rates = comparison.compute_deployed_rates(name)
    clauses = []
    if not math.isnan(rates["pd"].value):
        clauses.append(f"detects {rates['pd'].value:.1%} of the threats ({glossary.format_interval(rates['pd'])})")
    if not math.isnan(rates["pfa"].value):
        scan_kind = get_pfa_scan_kind(comparison.baseline_run.predictions.records)
        interval = glossary.format_interval(rates["pfa"])
        clauses.append(f"alarms on {rates['pfa'].value:.1%} of the {scan_kind} scans ({interval})")
    if not clauses:
        return ""
    overlaps = dict.fromkeys(run.predictions.subject_overlap for run in comparison.entries[name])
    sentences = [f"At its own threshold, {name} {' and '.join(clauses)}.", *map(describe_subject_overlap, overlaps)]
    return " ".join(sentences)


def _describe_changes(comparison: Comparison, name: str) -> list[str]:
    """Returns sentences on what would change if the entry `name` replaced the baseline."""
    baseline = comparison.baseline
    sentences = []
    if comparison.has_failed_validation(name):
        sentences.append(
            f"{name} did not reliably detect threats on the val split, so it never returns the verdict clear."
        )
    if comparison.has_more_unsuitable_scans(name):
        sentences.append(
            f"{comparison.count_unsuitable_scans(name)} of the scans fail the input checks of {name}, against "
            f"{comparison.count_unsuitable_scans(baseline)} for {baseline}: significantly worse."
        )
    for rate, pairs in comparison.find_discordant_pairs(name).items():
        if not (len(pairs.lost) or len(pairs.gained)):
            continue
        change = _DISCORDANT_PAIRS_TEMPLATES[rate].format(
            name=name, baseline=baseline, lost=len(pairs.lost), gained=len(pairs.gained)
        )
        sentence = f"{change}: {_get_significance_cell(pairs).display}."
        if rate == "pd" and (class_counts := _format_class_counts(comparison, pairs.lost)):
            sentence += f" The scans that it newly misses contain {class_counts}."
        sentences.append(sentence)
    return sentences or [f"At their own thresholds, {name} and {baseline} are correct on the same scans."]


def _format_class_counts(comparison: Comparison, scan_indices: Iterable[int]) -> str:
    counts = Counter(name for index in scan_indices for name in _get_object_classes(comparison, index))
    display_names = dict(zip(counts, get_display_names(list(counts)), strict=True))
    return ", ".join(f"{count} × {display_names[name]}" for name, count in counts.most_common())


def _get_object_classes(comparison: Comparison, scan_index: int) -> list[str]:
    """Returns the class name of each object of a scan that is not marked as difficult."""
    record = comparison.baseline_run.predictions.records[scan_index]
    classes = list(comparison.baseline_run.metrics.rankings)
    return [classes[label] for label in record.labels[~record.difficult]]


def _get_significance_cell(pairs: DiscordantPairs) -> DisplayText:
    if pairs.is_significantly_worse:
        return DisplayText("surely worse", "significantly worse")
    if pairs.is_significantly_better:
        return DisplayText("surely better", "significantly better")
    if len(pairs.lost) != len(pairs.gained):
        return DisplayText("may be chance", "not significant")
    return DisplayText("as good", "no net change")


def _average_metric(comparison: Comparison, name: str, metric: str) -> Estimate:
    """Returns `metric` averaged over the runs of the entry `name`."""
    return average_estimates([run.metrics.estimates[metric] for run in comparison.entries[name]])


def _compute_difference(comparison: Comparison, name: str, metric: str) -> Difference:
    difference = _average_metric(comparison, name, metric) - _average_metric(comparison, comparison.baseline, metric)
    return Difference(difference.value, difference.resampled)


def _describe_map_difference(comparison: Comparison, name: str) -> str:
    difference = _compute_difference(comparison, name, "map")
    if math.isnan(difference.value):
        return ""
    low, high = difference.interval
    points = f"{100 * abs(difference.value):.1f} points"
    if low <= 0 <= high:
        return f"The mAP of {name} and of {comparison.baseline} differs by {points}, which is not significant."
    direction = "above" if low > 0 else "below"
    return f"{name} is {points} of mAP {direction} {comparison.baseline}, which is significant (p < 0.05)."


def _build_operating_point_section(comparison: Comparison) -> Section:
    titles = glossary.OPERATING_POINT_TITLES
    rates = {name: comparison.compute_deployed_rates(name) for name in comparison.entries}
    defined_rates = [rate for rate in titles if not math.isnan(rates[comparison.baseline][rate].value)]
    rows = []
    for name, runs in comparison.entries.items():
        thresholds = " / ".join(f"{run.operating_point.threshold:.3f}" for run in runs)
        rows.append([name, thresholds, *(rates[name][rate] for rate in defined_rates)])
    tables = [Table("deployed", ("detector", "threshold", *(titles[rate] for rate in defined_rates)), rows)]

    change_rows = [
        [name, _CORRECT_OUTCOME_TITLES[rate], len(pairs.lost), len(pairs.gained), _get_significance_cell(pairs)]
        for name in comparison.challengers
        for rate, pairs in comparison.find_discordant_pairs(name).items()
        if rate in defined_rates
    ]
    if change_rows:
        header = ("detector", DisplayText("counted", "outcome"), "lost", "gained", "difference")
        caption = f"Compared with {comparison.baseline} (McNemar's exact test, p < 0.05)"
        tables.append(Table("exchanges", header, change_rows, caption))

    paragraphs = [
        f"Each detector uses its own threshold, as it would in deployment. {glossary.PD_PFA_DEFINITIONS}",
        glossary.CARRIER_DEFINITIONS,
    ]
    for name, runs in comparison.entries.items():
        if any(run.operating_point.max_pfa is None for run in runs):
            paragraphs.append(f"{name} has no val scores to calibrate a threshold on, so it uses the papers' 0.5.")
        if unsuitable_count := comparison.count_unsuitable_scans(name):
            paragraphs.append(
                f"Scans that fail the input checks of {name}, and so cannot be clear: {unsuitable_count}. "
                "Their detections are included in the metrics."
            )
    return Section("At the operating points", paragraphs, tables)


def _build_headline_section(comparison: Comparison) -> Section:
    baseline_estimates = comparison.baseline_run.metrics.estimates
    metrics = [metric for metric in HEADLINE_METRICS if not math.isnan(baseline_estimates[metric].value)]
    has_multi_run_entry = any(len(runs) > 1 for runs in comparison.entries.values())

    header = ["detector"]
    for metric in metrics:
        header += [glossary.METRIC_TITLES[metric], glossary.make_delta_title(metric)]
    if has_multi_run_entry:
        header.append("mAP of each run")

    rows = []
    for name, runs in comparison.entries.items():
        row: list[object] = [name]
        for metric in metrics:
            difference = "" if name == comparison.baseline else _compute_difference(comparison, name, metric)
            row += [_average_metric(comparison, name, metric), difference]
        if has_multi_run_entry:
            row.append(" / ".join(format_cell(float(run.metrics.estimates["map"].value)) for run in runs))
        rows.append(row)

    text = (
        f"Δ is the difference from {comparison.baseline}, with an interval from a paired bootstrap over scans. If the "
        "interval contains 0, the difference is not significant on this split. The intervals do not cover the "
        "variance over seeds."
    )
    return Section("Over all thresholds", [glossary.AP_DEFINITIONS, text], [Table("comparison", header, rows)])


def _build_class_section(comparison: Comparison) -> Section:
    baseline_ap = comparison.baseline_run.metrics.class_ap
    classes = [
        cell for name, cell in make_class_cells(list(baseline_ap)).items() if not math.isnan(baseline_ap[name].value)
    ]
    if not classes:
        return Section("AP by class", ["These scans contain no objects."])
    ap_by_entry = {
        name: [average_estimates([run.metrics.class_ap[class_name] for run in runs]).value for class_name in classes]
        for name, runs in comparison.entries.items()
    }
    table = Table("comparison_classes", ("class", *ap_by_entry), list(zip(classes, *ap_by_entry.values(), strict=True)))
    chart = charts.plot_radar([class_name.display for class_name in classes], ap_by_entry)
    return Section("AP by class", tables=[table], figures=[Figure("comparison_radar", chart, "AP by class.")])


def _format_lost_threats_csv(comparison: Comparison) -> str:
    """Returns lost.csv. It contains the scans' file names, so it is kept out of the page, which may be shared."""

    def format_hit_scores(name: str, scan_index: int) -> str:
        scores = (max(0, run.metrics.outcomes.max_hit_score[scan_index]) for run in comparison.entries[name])
        return " / ".join(f"{score:.3f}" for score in scores)

    rows = [
        [
            name,
            comparison.baseline_run.predictions.records[scan_index].id,
            " ".join(_get_object_classes(comparison, scan_index)),
            format_hit_scores(comparison.baseline, scan_index),
            format_hit_scores(name, scan_index),
        ]
        for name in comparison.challengers
        for scan_index in comparison.find_discordant_pairs(name)["pd"].lost
    ]
    return format_csv(("detector", "image_id", "classes", "first_score", "score"), rows)
