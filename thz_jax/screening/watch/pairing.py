"""Decides whether a view belongs to the open screening of its name, which the scanner may reuse for every person.

With reused names, only order and time separate people. A view whose pairing is in doubt starts a new screening, so
that both remain INCOMPLETE. The expected order is fixed and never learned from the log, because one wrong pair would
then shift all later ones.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from tfds_thz.names import VIEWS
from thz_jax.screening.people import ExpectedViews

HISTORY_LENGTH = 10
"""The number of screenings of one name that the pairing considers."""
SIMULTANEOUS_GAP_S = 2.0
"""Views that arrive within this interval can be in any order."""
UNIQUE_NAME_COUNT = 5
"""This many distinct names show that names identify people. Fewer may be those of lanes."""
_MIN_NAME_COUNT_IN_ORDER = 2
"""The same for views in the expected order, which are two people's only if two consecutive views were lost."""
_MAX_GAP_RATIO = 0.75
"""A gap is clearly shorter than another if it is at most this fraction of it."""


class WatchedScan(NamedTuple):
    """What the pairing and the repeat check know of a scan."""

    path: Path
    """The absolute path."""
    view_name: str
    seen_s: float
    """The Unix time at which the file was read."""
    modified_s: float
    speckle_hash: bytes


class LoggedScreening(NamedTuple):
    """A screening in the watch's log, with its scans in the order of logging."""

    number: int
    person: str | None
    """The name by which the files were grouped, or None without `--people`."""
    is_complete: bool
    scans: list[WatchedScan]


class PairingContext(NamedTuple):
    """The circumstances of a scan's arrival.

    Attributes:
      expected_views: the views of a complete screening. Names are in the order of acquisition.
      max_gap_s: the value of `--views-within`.
      is_anonymous: whether the path has no part that could identify a person, as in `incoming/front.png`.
      is_backlog: whether the file existed before the watch started.
      name_count: the result of `count_unique_names`.
      resumed_screening_number: the last screening that an earlier invocation logged, or 0.
    """

    expected_views: ExpectedViews
    max_gap_s: float
    is_anonymous: bool
    is_backlog: bool
    name_count: int
    resumed_screening_number: int


def count_unique_names(recent_screenings: Sequence[LoggedScreening], buffered_names: Iterable[str]) -> int:
    """Returns the number of distinct names of recent and buffered scans, or 0 if most screenings reuse a name."""
    names = {screening.person or str(screening.scans[0].path) for screening in recent_screenings}
    if recent_screenings and 2 * len(names) <= len(recent_screenings):
        return 0
    return len(names.union(buffered_names))


def get_open_screening(path: Path, history: Sequence[LoggedScreening]) -> LoggedScreening | None:
    """Returns the last of `history`, the screenings of one name, unless it already has the absolute path `path`."""
    return history[-1] if history and not _has_path(history[-1], path) else None


def find_pairing_doubt(scan: WatchedScan, history: Sequence[LoggedScreening], context: PairingContext) -> str:
    """Returns why `scan` may show another person than the last screening of `history`, or "" if it joins it.

    Args:
      scan: the new view.
      history: the last `HISTORY_LENGTH` screenings of its name, oldest first. The last one is open.
      context: the circumstances of its arrival.
    """
    *closed_screenings, screening = history
    is_in_order = _is_in_order([*screening.scans, scan], context.expected_views)
    is_name_reused = context.is_anonymous or bool(closed_screenings)
    if not is_name_reused and context.name_count >= (_MIN_NAME_COUNT_IN_ORDER if is_in_order else UNIQUE_NAME_COUNT):
        return ""

    gap_s = _compute_gap_s(scan, screening)
    if gap_s > context.max_gap_s:
        return f"it is {gap_s:.1f} s from the previous view, and --views-within is {context.max_gap_s:g}"
    if screening.number <= context.resumed_screening_number:
        return "the watch was restarted after the previous view"
    if gap_s > SIMULTANEOUS_GAP_S and is_name_reused and context.is_backlog:
        return "it was written while the watch was not running"
    if _has_order_conflict(gap_s, is_in_order, history, context):
        return "the views are not in the order of --views, so one may have been lost"
    return ""


def _has_order_conflict(
    gap_s: float, is_in_order: bool, history: Sequence[LoggedScreening], context: PairingContext
) -> bool:
    """Returns whether, by the order of arrival, a view `gap_s` from the open screening may be the next person's."""
    *closed_screenings, screening = history
    complete_screenings = [closed for closed in closed_screenings if closed.is_complete]
    if not all(_is_in_order(complete.scans, context.expected_views) for complete in complete_screenings):
        return gap_s > SIMULTANEOUS_GAP_S  # this scanner writes its views together, and their order means nothing
    is_simultaneous = gap_s <= SIMULTANEOUS_GAP_S
    if not closed_screenings:
        return not (is_in_order or is_simultaneous)

    first_scan = screening.scans[0]
    previous_screening = closed_screenings[-1]
    previous_gap_s = _compute_gap_s(first_scan, previous_screening)
    is_clearly_nearer = gap_s <= _MAX_GAP_RATIO * previous_gap_s
    if not is_in_order:
        return not (is_simultaneous and is_clearly_nearer)
    # Back, front, back is a lost front view, or else a scanner that starts with the back view. A complete screening
    # rules out the second.
    may_continue_previous = previous_gap_s <= context.max_gap_s and not _has_path(previous_screening, first_scan.path)
    return may_continue_previous and not (complete_screenings or is_simultaneous or is_clearly_nearer)


def _has_path(screening: LoggedScreening, path: Path) -> bool:
    return any(scan.path == path for scan in screening.scans)


def _compute_gap_s(scan: WatchedScan, screening: LoggedScreening) -> float:
    """Returns the interval to the nearest scan of `screening`, by the clock that gives the longer one.

    Neither clock suffices: old files are read in quick succession, and a scanner can give all files one mtime.
    """
    return min(
        max(abs(scan.seen_s - other.seen_s), abs(scan.modified_s - other.modified_s)) for other in screening.scans
    )


def _is_in_order(scans: Sequence[WatchedScan], expected_views: ExpectedViews) -> bool:
    """Returns whether named views arrived in the order of `expected_views`, and unnamed ones in that of their stems."""
    view_order = VIEWS if isinstance(expected_views, int) else (*expected_views, *VIEWS)
    scans = sorted(scans, key=lambda scan: (scan.seen_s, scan.modified_s))  # the debounce time can reorder them
    view_indices = [view_order.index(scan.view_name) for scan in scans if scan.view_name in view_order]
    stem_keys = [(len(scan.path.stem), scan.path.stem) for scan in scans if not scan.view_name]  # "9" before "10"
    return view_indices == sorted(view_indices) and stem_keys == sorted(stem_keys)
