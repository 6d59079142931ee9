"""Person-level rates: the fraction of carriers that are caught, and of empty people that are stopped.

A screening is one pass of a person through the scanner. It is represented by the indices of its views among the
evaluated scans.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tfds_thz.records import ScanRecord
from thz_jax.metrics.bootstrap import Estimate
from thz_jax.metrics.detections import Detections
from thz_jax.metrics.image_level import HEADLINE_PFA, Outcomes

Screenings = Sequence[Sequence[int]]
MIN_EMPTY_PEOPLE = round(1 / HEADLINE_PFA)
"""With fewer, 2% is less than one person, and their maximum score would be an optimistically biased threshold."""


class CaughtCounts(NamedTuple):
    """Counts for the carriers of one item class or body region. The field names are keys of metrics.json."""

    carriers: int
    caught: int
    only_item: int
    """The carriers who had no other item. The rest may have been caught because of another item."""
    caught_by_only_item: int


class MultiViewRates(NamedTuple):
    """The rates of multi-view screenings, with one verdict per person and with one verdict per view."""

    screening_count: int
    threat_count: int
    empty_count: int
    estimates: dict[str, Estimate]
    """person_pd, person_pfa, view_pd and view_pfa. Empty if no screening has several views."""


def find_complete_screenings(
    records: Sequence[ScanRecord], all_records: Iterable[ScanRecord], train_fingerprints: Collection[str] = ()
) -> list[list[int]]:
    """Finds the screenings that have all their views in `records`, and none in the training set.

    Incomplete screenings are excluded because the item may be in the missing view. A scan that is not known to have
    other views is a screening by itself.

    Args:
      records: the evaluated scans.
      all_records: every scan of the source.
      train_fingerprints: of the scans that the detector was trained on.

    Returns:
      The indices into `records` of each screening's views.
    """
    unseen_ids = {record.id for record in records if record.fingerprint not in train_fingerprints}
    incomplete_sessions = {record.name.session for record in all_records if record.id not in unseen_ids}
    indices_by_session: dict[str | int, list[int]] = defaultdict(list)
    for index, record in enumerate(records):
        if record.id in unseen_ids:
            indices_by_session[record.name.session or index].append(index)
    return [indices for session, indices in indices_by_session.items() if session not in incomplete_sessions]


def compute_person_outcomes(
    records: Sequence[ScanRecord], detections: Sequence[Detections], screenings: Screenings
) -> Outcomes:
    """Returns outcomes in which carriers are threats, empty people are clean, and any box in any view is an alarm.

    The arrays have one entry per scan, and a screening is stored at the index of its first view. The bootstrap
    weights of the scans therefore resample the screenings too.
    """
    is_carrier = np.zeros(len(records), bool)
    is_empty = np.zeros(len(records), bool)
    max_scores = np.full(len(records), -np.inf)
    for view_indices in screenings:
        first_index = view_indices[0]
        is_empty[first_index] = all(records[index].is_empty for index in view_indices)
        is_carrier[first_index] = not is_empty[first_index]
        max_scores[first_index] = max(detections[index].scores.max(initial=-np.inf) for index in view_indices)
    return Outcomes(
        is_threat=is_carrier,
        is_clean=is_empty,
        max_hit_score=np.where(is_carrier, max_scores, -np.inf),
        max_false_score=np.where(is_empty, max_scores, -np.inf),
    )


def compute_caught_at_2pct(person_outcomes: Outcomes, weights: np.ndarray) -> np.ndarray:
    """Returns the fraction [R] of carriers caught while at most 2% of the empty people are stopped.

    `weights` has shape [R, scans]. The result is NaN with fewer than `MIN_EMPTY_PEOPLE` empty people.
    """
    if person_outcomes.is_clean.sum() < MIN_EMPTY_PEOPLE:
        return np.full(len(weights), np.nan)
    return person_outcomes.compute_pd_at_pfa(HEADLINE_PFA, weights)


def count_caught_by_item_and_region(
    records: Sequence[ScanRecord], person_outcomes: Outcomes, threshold: float | np.ndarray
) -> dict[str, dict[str, CaughtCounts]]:
    """Counts the caught carriers among those whose metadata lists their items.

    Args:
      records: the evaluated scans.
      person_outcomes: from `compute_person_outcomes`.
      threshold: a scalar or an array [scans], used only with fewer than `MIN_EMPTY_PEOPLE` empty people. Otherwise
        the threshold is the one that stops 2% of them.

    Returns:
      The counts by item name under "item", and by body region under "place".
    """
    if person_outcomes.is_clean.sum() >= MIN_EMPTY_PEOPLE:
        unit_weights = np.ones((1, len(records)))
        is_caught = person_outcomes.max_hit_score > person_outcomes.get_threshold_at_pfa(HEADLINE_PFA, unit_weights)
    else:
        is_caught = person_outcomes.max_hit_score >= threshold

    counts: dict[str, dict[str, np.ndarray]] = {"item": {}, "place": {}}
    for index in np.flatnonzero(person_outcomes.is_threat).tolist():
        items = records[index].carried_items
        has_one_item = len(items) == 1
        increment = (1, is_caught[index], has_one_item, is_caught[index] and has_one_item)  # as in `CaughtCounts`
        groups_by_attribute = {"item": {item.name for item in items}, "place": {item.body_region for item in items}}
        for attribute, groups in groups_by_attribute.items():
            for group in groups - {""}:
                group_counts = counts[attribute].setdefault(group, np.zeros(len(increment), int))
                group_counts += increment
    return {
        attribute: {group: CaughtCounts(*counts_by_group[group].tolist()) for group in sorted(counts_by_group)}
        for attribute, counts_by_group in counts.items()
    }


def compute_multi_view_rates(scan_outcomes: Outcomes, screenings: Screenings, threshold: float) -> MultiViewRates:
    """Computes Pd and Pfa at `threshold`, per person and per view, on the `screenings` that have several views."""
    multi_view_screenings = [view_indices for view_indices in screenings if len(view_indices) > 1]
    if not multi_view_screenings:
        return MultiViewRates(screening_count=0, threat_count=0, empty_count=0, estimates={})
    single_views = [[index] for view_indices in multi_view_screenings for index in view_indices]
    person_outcomes = scan_outcomes.merge_groups(multi_view_screenings)
    person_rates = person_outcomes.estimate_rates(threshold)
    view_rates = scan_outcomes.merge_groups(single_views).estimate_rates(threshold)
    return MultiViewRates(
        screening_count=len(multi_view_screenings),
        threat_count=int(person_outcomes.is_threat.sum()),
        empty_count=int(person_outcomes.is_clean.sum()),
        estimates={
            "person_pd": person_rates["pd"],
            "person_pfa": person_rates["pfa"],
            "view_pd": view_rates["pd"],
            "view_pfa": view_rates["pfa"],
        },
    )


def anonymize_subjects(records: Iterable[ScanRecord]) -> dict[str, str]:
    """Maps the subjects' names, in sorted order, to "person 1", "person 2" and so on, for outputs that are shared."""
    names = sorted({record.name.subject for record in records} - {""})
    return {name: f"person {number}" for number, name in enumerate(names, start=1)}
