"""The summary at the top of an evaluation report: the main results and their caveats, in sentences."""

import math
from collections.abc import Iterator, Mapping

from thz_jax.evaluation.evaluator import EvaluationResult
from thz_jax.metrics import binomial
from thz_jax.metrics.bootstrap import Estimate
from thz_jax.metrics.error_analysis import Recall
from thz_jax.metrics.image_level import get_pfa_scan_kind
from thz_jax.metrics.operating_point import describe_subject_overlap
from thz_jax.metrics.person_level import anonymize_subjects
from thz_jax.report.glossary import NO_EMPTY_SCANS_NOTE, format_interval, format_interval_sentence
from thz_jax.report.page import format_cell, make_class_cells

_BREAKDOWN_TITLES = {"class": "class", "zone": "body zone", "size": "box area (px²)"}


def build_summary(result: EvaluationResult) -> list[str]:
    """Returns the paragraphs of `Page.summary`."""
    paragraphs = [
        " ".join(result.predictions.notes),
        _describe_carriers(result),
        _describe_pd(result),
        _describe_pfa(result),
        _describe_lowest_recall(result),
        " ".join(_generate_caveats(result)),
    ]
    return [paragraph for paragraph in paragraphs if paragraph]


def _format_count(rate: Estimate, trial_count: int) -> str:
    return f"{round(rate.value * trial_count)} of the {trial_count}"


def _format_rate(rate: Estimate) -> str:
    return f"{rate.value:.1%}, {format_interval(rate)}"


def _describe_pd(result: EvaluationResult) -> str:
    threat_count = result.metrics.empty_scan_outcomes.trial_counts["pd"]
    if not threat_count:
        return "No scan contains an object, so the probability of detection (Pd) is undefined."
    pd = result.operating_point_rates["pd"]
    return (
        f"The detector finds an object in {_format_count(pd, threat_count)} scans that contain one ({pd.value:.1%}). "
        f"{format_interval_sentence(pd)}"
    )


def _describe_pfa(result: EvaluationResult) -> str:
    negative_count = result.metrics.empty_scan_outcomes.trial_counts["pfa"]
    if not negative_count:
        return "No scan is empty, so the probability of false alarm (Pfa) is undefined."
    pfa = result.operating_point_rates["pfa"]
    scan_kind = get_pfa_scan_kind(result.predictions.records)
    return (
        f"It raises an alarm on {_format_count(pfa, negative_count)} {scan_kind} scans ({pfa.value:.1%}). "
        f"{format_interval_sentence(pfa)}"
    )


def _describe_carriers(result: EvaluationResult) -> str:
    """Returns the person-level result, or "" unless there are both carriers and empty people.

    With only one of the two groups, a detector that always or never alarms would look perfect.
    """
    carrier_count = result.metrics.person_outcomes.trial_counts["pd"]
    empty_count = result.metrics.person_outcomes.trial_counts["pfa"]
    if not (carrier_count and empty_count):
        return ""
    caught = result.operating_point_rates["caught"]
    stopped = result.operating_point_rates["stopped"]
    at_operating_point = (
        f"catches {_format_count(caught, carrier_count)} carriers ({_format_rate(caught)}), "
        f"and stops {_format_count(stopped, empty_count)} people who carry nothing ({_format_rate(stopped)})."
    )
    caught_at_2pct = result.metrics.estimates["caught_at_2pct"]
    if math.isnan(caught_at_2pct.value):
        return f"With all views combined, the detector {at_operating_point}"
    return (
        "At a threshold that stops at most 2% of the people who carry nothing, the detector catches "
        f"{_format_count(caught_at_2pct, carrier_count)} carriers ({caught_at_2pct.value:.1%}), with all views "
        f"combined. {format_interval_sentence(caught_at_2pct)} At its own threshold it {at_operating_point}"
    )


def _generate_caveats(result: EvaluationResult) -> Iterator[str]:
    """Yields a sentence for each condition that limits how far the metrics can be trusted."""
    predictions = result.predictions
    operating_point = result.operating_point
    if predictions.has_failed_validation:
        yield "This model did not reliably detect threats on the val split, so it never returns the verdict clear."
    if predictions.unsuitable_scan_count:
        yield (
            f"Scans that fail the model's input checks, and so cannot be clear: {predictions.unsuitable_scan_count}. "
            "Their detections are included in the metrics."
        )

    subject_count = len(anonymize_subjects(predictions.records))
    if predictions.seen_subject_count:
        yield (
            f"It was trained on scans of {predictions.seen_subject_count} of these {subject_count} subjects, "
            "so expect lower metrics on unseen subjects."
        )
    else:
        yield describe_subject_overlap(predictions.subject_overlap)

    has_clean_carrier_scans = result.metrics.empty_scan_outcomes.trial_counts != result.metrics.outcomes.trial_counts
    is_calibrated_on_clean_scans = predictions.calibration.counted == "clean val"
    if get_pfa_scan_kind(predictions.records) == "clean":
        yield NO_EMPTY_SCANS_NOTE
    elif is_calibrated_on_clean_scans and operating_point.max_pfa is not None and has_clean_carrier_scans:
        yield (
            "Its threshold was calibrated on all val scans without annotations, including those of carriers. "
            "Run thz calibrate to recalibrate it on empty scans."
        )

    if operating_point.max_pfa is None:
        yield f"An alarm is a detection with {operating_point}."
    elif predictions.is_calibration_set:
        yield "The alarm threshold was calibrated on these same scans, so the rates are optimistically biased."
    if result.sample_size_note:
        yield result.sample_size_note


def _describe_lowest_recall(result: EvaluationResult) -> str:
    sentences = []
    passed_over = []
    for attribute, title in _BREAKDOWN_TITLES.items():
        recall_by_group = result.error_analysis.recall[attribute]
        group = find_lowest_recall_group(recall_by_group)
        if not group:
            continue
        class_cells = make_class_cells(result.classes) if attribute == "class" else {}
        names = {name: format_cell(class_cells.get(name, name)) for name in recall_by_group}
        detected_count, object_count = recall_by_group[group]
        sentences.append(f"Lowest recall by {title}: {names[group]}, with {detected_count} of {object_count} detected.")
        passed_over += [
            f"{title} {names[name]}, {recall.found} of {recall.objects}"
            for name, recall in recall_by_group.items()
            if recall.found * object_count < detected_count * recall.objects
        ]
    if passed_over:
        sentences.append(
            "Groups are ranked by the upper bound of their confidence interval, so these have too few objects to "
            f"count as weaker, although their recall is lower: {'; '.join(passed_over)}."
        )
    return " ".join(sentences)


def find_lowest_recall_group(recall_by_group: Mapping[str, Recall]) -> str | None:
    """Returns the group whose recall has the lowest upper confidence bound, or None if all have the same recall.

    Ranking by the bound keeps one missed object of a rare group from being reported as the main weakness.
    """
    recalls = {name: detected_count / object_count for name, (detected_count, object_count) in recall_by_group.items()}
    best_recall = max(recalls.values(), default=0)
    candidates = [name for name, recall in recalls.items() if recall < best_recall]
    return min(candidates, key=lambda name: binomial.compute_interval(*recall_by_group[name])[1], default=None)
