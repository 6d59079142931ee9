"""Upgrades `watch.json`, in which `predict --watch` kept its state up to version 0.5, to entries for the watch log."""

import os
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, TypedDict

from thz_jax.structures.schema import Schema


class _RowV1(NamedTuple):
    image_id: str
    file: str
    verdict: Literal["ALARM", "clear", "UNSUITABLE", "UNREADABLE"]
    detail: str


class _WatchStateV1(Schema):
    format_version: Literal[1]
    call: dict[str, Any]
    """The command's options, together with the fields that identify the model."""
    rows: list[_RowV1]
    stamps: dict[str, tuple[int, int]]
    """Each file's size and modification time in nanoseconds, by absolute path."""


class UpgradedScan(TypedDict):
    """A row of `verdicts.csv`, with the data that the watch log stores beside it."""

    image_id: str
    file: str
    verdict: Any
    detail: str
    time_s: float
    detections: list[dict[str, Any]]


class UpgradedWatchState(TypedDict):
    """The content of a `watch.json`, in the terms of the watch log."""

    model_fields: dict[str, Any]
    """Contains the fields of the model's `ModelInfo`, among others."""
    grouping: Any
    """The value of `--people`, or None."""
    file_stats: dict[str, tuple[int, int]]
    """(size, modification time in nanoseconds) of each processed file, by absolute path."""
    scans: list[UpgradedScan]


def upgrade_watch_state(document: Any, detections: Iterable[dict[str, Any]], saved_s: float) -> UpgradedWatchState:
    """Converts a parsed `watch.json`.

    Its rows have no timestamp, so each gets the modification time of its scan file, or else `saved_s`.

    Args:
      document: the parsed `watch.json`.
      detections: the entries of the `detections.json` in the same directory.
      saved_s: the modification time of `watch.json`, as Unix time.

    Raises:
      ValueError: `document` is not a watch state of format version 1.
    """
    state = _WatchStateV1.model_validate(document)
    detections_by_image_id = defaultdict(list)
    for detection in detections:
        detections_by_image_id[detection["image_id"]].append(detection)
    scans = []
    for row in state.rows:
        file_stat = state.stamps.get(os.path.abspath(row.file))
        scans.append(
            UpgradedScan(
                image_id=row.image_id,
                file=row.file,
                verdict=row.verdict,
                detail=row.detail,
                time_s=file_stat[1] / 1e9 if file_stat else saved_s,
                detections=detections_by_image_id[row.image_id],
            )
        )
    return UpgradedWatchState(
        model_fields=state.call, grouping=state.call.get("people"), file_stats=state.stamps, scans=scans
    )
