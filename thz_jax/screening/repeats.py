"""The repeat check of `predict --people`, the watch and the service: a view counts only if it is a scan of its own.

A scan that is sent as both front and back, or that a frozen scanner sends again for the next person, shows nothing of
the view that it stands for. It can alarm, but it is never clear.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from thz_jax.inference.result import CLEAR, UNSUITABLE, ScanResult
from thz_jax.quality.speckle_hash import NO_HASH, compute_speckle_hash, find_copy_indices
from thz_jax.screening.records import ViewRecord

RECENT_SCREENING_COUNT = 100
"""The number of earlier screenings whose views a scan is compared with."""


class HashedView(NamedTuple):
    """An earlier view that a scan may repeat."""

    speckle_hash: bytes
    description: str
    """The view as a cause names it: the result of `describe_view`."""


def hash_result(result: ScanResult) -> bytes:
    """Returns the speckle hash of the scan in `result`, or `NO_HASH` if it is unreadable or blank."""
    return NO_HASH if result.pixels is None else compute_speckle_hash(result.pixels)


def describe_view(view_name: str, screening_number: int | None = None) -> str:
    """Returns a text such as "the front view of screening 7". None stands for the screening that is being checked."""
    view_text = f"the {view_name} view" if view_name else "a view"
    return f"{view_text} of {'this screening' if screening_number is None else f'screening {screening_number}'}"


def append_repeat_cause(cause: str, description: str) -> str:
    """Returns `cause`, extended by the statement that the scan repeats the view `description`."""
    return "; ".join(filter(None, (cause, f"the scan repeats {description}")))


def mark_repeated_result(result: ScanResult, description: str) -> ScanResult:
    """Returns `result` as a repeat of the view `description`, which makes it UNSUITABLE unless it alarms."""
    return replace(result, cause=append_repeat_cause(result.cause, description))


def mark_repeated_views(
    views: Sequence[ViewRecord], speckle_hashes: Sequence[bytes], recent_views: Sequence[HashedView]
) -> list[ViewRecord]:
    """Returns the views of one screening, with a cause on each repeat, which is UNSUITABLE in place of clear.

    Args:
      views: the results of one person's scans. Each is compared with those before it.
      speckle_hashes: the result of `hash_result` for each of `views`.
      recent_views: the views of the last `RECENT_SCREENING_COUNT` screenings, oldest first.
    """
    earlier_views = list(recent_views)
    marked_views = []
    for view, speckle_hash in zip(views, speckle_hashes, strict=True):
        if copy_indices := find_copy_indices(speckle_hash, [earlier.speckle_hash for earlier in earlier_views]):
            cause = append_repeat_cause(view.cause, earlier_views[copy_indices[0]].description)
            verdict = UNSUITABLE if view.verdict == CLEAR else view.verdict
            marked_views.append(view.model_copy(update={"verdict": verdict, "cause": cause}))
        else:
            marked_views.append(view)
        earlier_views.append(HashedView(speckle_hash, describe_view(view.name)))
    return marked_views
