"""The person-level sections of a report: the carriers caught, and the empty people stopped."""

import math
from collections.abc import Collection, Mapping

from thz_jax.metrics.bootstrap import Estimate, estimate_rate
from thz_jax.metrics.image_level import Outcomes
from thz_jax.metrics.person_level import MIN_EMPTY_PEOPLE, CaughtCounts
from thz_jax.report import charts
from thz_jax.report.glossary import CARRIER_DEFINITIONS
from thz_jax.report.page import DisplayText, Figure, Section, Table, format_cell, make_class_cells

_MULTIPLE_ITEMS_NOTE = (
    "Items and body regions come from the dataset's metadata. A carrier of several items is counted under each, "
    "although one item may have caused the alarm. The last two columns therefore count only carriers of a single item."
)
_REGION_BY_PUBLIC_CODE = {
    "B": "back",
    "C": "chest",
    "LA": "left arm",
    "LL": "left lower leg",
    "LT": "left thigh",
    "N": "buttocks",
    "RA": "right arm",
    "RL": "right lower leg",
    "RT": "right thigh",
    "S": "stomach",
    "W": "waist",
}
"""The papers do not define these codes. The regions are where the annotated boxes of each code lie."""


def build_carrier_sections(
    outcomes: Outcomes,
    estimates: Mapping[str, Estimate],
    caught_counts: Mapping[str, Mapping[str, CaughtCounts]],
    roc_curves: Mapping[str, charts.Series],
    note: str = "",
) -> list[Section]:
    """Returns the section "Carriers caught" and, if there are counts, its breakdown by item and body region.

    Args:
      outcomes: the person-level outcomes.
      estimates: must contain "caught_at_2pct", and "caught" and "stopped" at the operating point.
      caught_counts: by attribute ("item" or "place"), then by group.
      roc_curves: (stopped, caught) by legend entry.
      note: an additional paragraph.
    """
    carrier_count = outcomes.trial_counts["pd"]
    empty_count = outcomes.trial_counts["pfa"]
    paragraphs = [CARRIER_DEFINITIONS]
    if note:
        paragraphs.append(note)

    threshold_name = "the operating point"
    rows: list[list[object]] = [[threshold_name, estimates["caught"], estimates["stopped"]]]
    if math.isnan(estimates["caught_at_2pct"].value):
        paragraphs.append(f"Carriers caught at 2% false stops requires at least {MIN_EMPTY_PEOPLE} empty people.")
    else:
        threshold_name = DisplayText("2% of the empty people", "2% false stops")
        rows.insert(0, [threshold_name, estimates["caught_at_2pct"], ""])
    header = (DisplayText("at", "threshold"), "caught", "stopped")
    table = Table("carriers", header, rows, caption=f"Carriers: {carrier_count}. Empty people: {empty_count}.")

    figures = []
    if empty_count:
        chart = charts.plot_roc_curves(
            roc_curves,
            negative_count=empty_count,
            operating_point=(estimates["stopped"].value, estimates["caught"].value),
            x_label="empty people stopped, %",
            y_label="carriers caught, %",
        )
        figures.append(Figure("carriers", chart, "Person-level ROC curve. The dot is the operating point."))
    sections = [Section("Carriers caught", paragraphs, [table], figures)]

    breakdowns = [
        _build_breakdown_table(attribute, counts_by_group, format_cell(threshold_name))
        for attribute, counts_by_group in caught_counts.items()
        if counts_by_group
    ]
    if breakdowns:
        notes = [_MULTIPLE_ITEMS_NOTE]
        if region_key := format_region_key(caught_counts["place"]):
            notes.append(region_key)
        sections.append(Section("By item and body region", notes, breakdowns))
    return sections


def format_region_key(regions: Collection[str]) -> str:
    """Returns a key to `regions` if all are codes of the public dataset's file names, and otherwise ""."""
    if not regions or not _REGION_BY_PUBLIC_CODE.keys() >= set(regions):
        return ""
    entries = ", ".join(f"{code} {_REGION_BY_PUBLIC_CODE[code]}" for code in regions)
    return (
        f"Key to the body regions: {entries}. Left and right are the person's own. The public dataset does not define "
        "these codes, so their meaning is inferred from the positions of its boxes."
    )


def _build_breakdown_table(attribute: str, counts_by_group: Mapping[str, CaughtCounts], threshold_name: str) -> Table:
    group_cells: Mapping[str, str] = make_class_cells(list(counts_by_group)) if attribute == "item" else {}
    rows = [
        [
            group_cells.get(group, group),
            carrier_count,
            estimate_rate(caught_count, carrier_count),
            single_item_count,
            estimate_rate(single_item_caught_count, single_item_count),
        ]
        for group, (carrier_count, caught_count, single_item_count, single_item_caught_count) in counts_by_group.items()
    ]
    title = "body region" if attribute == "place" else attribute
    header = (
        DisplayText(attribute, title),
        "carriers",
        "caught",
        DisplayText("alone", "single-item carriers"),
        DisplayText("caught alone", "caught"),
    )
    return Table(f"caught_by_{attribute}", header, rows, caption=f"By {title}, at {threshold_name}")
