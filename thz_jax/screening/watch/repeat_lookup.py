"""Finds the logged view that a watched file repeats. A second format of a scan, or a rename, is no repeat."""

from collections.abc import Callable, Sequence
from pathlib import Path

from thz_jax.quality.speckle_hash import find_copy_indices
from thz_jax.screening.people import get_scan_key
from thz_jax.screening.repeats import describe_view
from thz_jax.screening.watch.pairing import SIMULTANEOUS_GAP_S, LoggedScreening, WatchedScan


def describe_repeated_view(
    scan: WatchedScan,
    screenings: Sequence[LoggedScreening],
    own_screening: LoggedScreening | None,
    is_moved_from: Callable[[Path], bool],
) -> str:
    """Returns the description of the oldest view in `screenings` that `scan` repeats, or "" if there is none.

    Args:
      scan: the new scan.
      screenings: the recent screenings, oldest first.
      own_screening: the screening that `scan` joins, or None if it starts one.
      is_moved_from: returns whether the file of `scan` is the one last processed at a path, and has left that path.
    """
    if own_screening and own_screening not in screenings:
        screenings = [own_screening, *screenings]
    candidates = [(screening, other) for screening in screenings for other in screening.scans]
    copy_indices = find_copy_indices(scan.speckle_hash, [other.speckle_hash for _, other in candidates])
    copies = [candidates[index] for index in copy_indices]

    # Only the latest row of a path can be this file under its previous name, or in its previous state.
    latest_copy_by_path = {other.path: (screening, other) for screening, other in copies}
    superseded_keys = {
        (screening.number, get_scan_key(other.path))
        for screening, other in latest_copy_by_path.values()
        if screening != own_screening and _is_same_file(scan, other, screening, is_moved_from)
    }
    for screening, other in copies:
        is_own = screening == own_screening
        is_other_format = other.path != scan.path and get_scan_key(other.path) == get_scan_key(scan.path)
        if is_other_format and (is_own or screening.person is None):
            continue
        if (screening.number, get_scan_key(other.path)) not in superseded_keys:
            return f"{describe_view(other.view_name, None if is_own else screening.number)} ({other.path.name})"
    return ""


def _is_same_file(
    scan: WatchedScan, earlier: WatchedScan, screening: LoggedScreening, is_moved_from: Callable[[Path], bool]
) -> bool:
    """Returns whether `scan` is the file of `earlier`, written twice or renamed without passing to another person."""
    if earlier.path == scan.path:
        return not screening.is_complete and abs(scan.seen_s - earlier.seen_s) <= SIMULTANEOUS_GAP_S
    has_person_verdict = screening.person is not None and screening.is_complete
    is_archived = scan.path.name == earlier.path.name and scan.path.is_relative_to(earlier.path.parent)
    return (is_archived or not has_person_verdict) and is_moved_from(earlier.path)
