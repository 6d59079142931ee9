"""The titles and definitions of metrics that all reports share."""

import math
from collections.abc import Mapping

from tfds_thz.splits.assignment import ALL_SPLITS
from thz_jax.metrics import binomial
from thz_jax.metrics.bootstrap import Estimate
from thz_jax.report.page import DisplayText, format_cell

METRIC_TITLES: dict[str, str] = {
    "caught_at_2pct": DisplayText("carriers caught at 2%", "carriers caught at 2% false stops"),
    "pd_at_2pct_empty": DisplayText("Pd at 2% of empty scans", "Pd at 2% Pfa (empty scans)"),
    "pd_at_2pct_pfa": DisplayText("Pd at 2% of clean scans", "Pd at 2% Pfa (clean scans)"),
    "map": "mAP",
    "map_without_md": DisplayText("mAP without MD", "mAP excluding metal dagger"),
    "single_class_ap": "single-class AP",
    "pd": "Pd at score 0.5",
    "pfa": "Pfa of clean scans at score 0.5",
    "detection_rate": DisplayText("DR at score 0.5", "detection rate (DR) at score 0.5"),
    "false_alarm_rate": DisplayText("FAR at score 0.5", "false alarm rate (FAR) at score 0.5"),
}
"""By the keys of `Metrics.estimates`."""
OPERATING_POINT_TITLES = {"pd": "Pd", "pfa": "Pfa", "caught": "carriers caught", "stopped": "empty people stopped"}
"""Of the rates at a model's own threshold."""
METRIC_COLUMN = DisplayText("figure", "metric")
"""The header of a column of metric titles."""
_TILE_TITLES = {
    "caught_at_2pct": format_cell(METRIC_TITLES["caught_at_2pct"]),
    "pd": "threats detected (Pd)",
    "pfa": "false alarms (Pfa)",
    "map": "mAP",
    "single_class_ap": "single-class AP",
}

PD_PFA_DEFINITIONS = (
    "Pd (probability of detection) is the fraction of scans with an object that have an alarm on that object. "
    "Pfa (probability of false alarm) is the fraction of empty scans that have any alarm. A scan is clean if it has no "
    "annotation, and empty if it is clean and its subject is not known to have carried an item."
)
AP_DEFINITIONS = (
    "AP (average precision) is the area under the precision-recall curve of a class: 100 means that every object is "
    "ranked above every false positive. mAP is the mean AP over the classes. Single-class AP ignores the predicted "
    "class. A metric at 2% uses the best threshold at which at most 2% of the evaluated negatives raise an alarm: "
    "people who carry nothing (false stops), empty scans or clean scans."
)
CARRIER_DEFINITIONS = (
    "A screening is one pass of a person through the scanner, with all its views. A carrier has an item on them, "
    "whether or not it is annotated, and is caught if any view raises an alarm. An empty person has none, and is "
    "stopped if any view raises an alarm."
)
UNITS_NOTE = "Metrics are in percent, with 95% confidence intervals in parentheses."
NO_EMPTY_SCANS_NOTE = "Every subject carried an item, so Pfa is measured on the scans without annotations."


def make_delta_title(metric: str) -> DisplayText:
    """Returns the header of a column of differences in `metric`, which is a key of `METRIC_TITLES`."""
    title = METRIC_TITLES[metric]
    return DisplayText(f"Δ {title}", f"Δ {format_cell(title)}")


def select_tiles(estimates: Mapping[str, Estimate]) -> list[tuple[str, Estimate]]:
    """Returns `Page.tiles`: the title and estimate of each main metric that is not NaN."""
    return [(title, estimates[name]) for name, title in _TILE_TITLES.items() if not math.isnan(estimates[name].value)]


def format_split_name(split: str) -> str:
    """Returns a split's name for use in a title, such as "the val split" or "all scans"."""
    return "all scans" if split == ALL_SPLITS else f"the {split} split"


def format_interval(estimate: Estimate) -> str:
    """Returns the confidence interval of a rate as a phrase, such as "95% CI 0.4% to 5.7%"."""
    return binomial.format_interval(*estimate.interval)


def format_interval_sentence(estimate: Estimate) -> str:
    """Returns a sentence that states the confidence interval of a rate."""
    low, high = estimate.interval
    return f"The 95% confidence interval is {low:.1%} to {high:.1%}."
