"""The annotations and metadata of a scan, without its pixels."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from tfds_thz.names import ScanName, parse_name

Box = tuple[float, float, float, float]


class AnnotatedObject(NamedTuple):
    """A ground-truth box with its class index."""

    label: int
    box_xyxy: Box
    difficult: bool = False


class CarriedItem(NamedTuple):
    """An item that the file name or the people table lists for a subject."""

    name: str
    """As spelled in the file name or the table. It need not be a class name."""
    body_region: str
    """Empty if unknown."""


@dataclass(frozen=True, eq=False)
class ScanRecord:
    """The ground truth of one scan. Boxes are in 0-based pixel coordinates of the scan at its original size."""

    id: str
    size_hw: tuple[int, int]
    fingerprint: str
    """A hash of the decoded pixels."""
    boxes_xyxy: np.ndarray  # [N, 4] float32
    labels: np.ndarray  # [N] int
    difficult: np.ndarray  # [N] bool
    person_xyxy: np.ndarray | None = None  # [4]
    explicit_name: ScanName | None = None
    """Metadata from a people table or the scan's directories, if it differs from what `id` parses to."""
    session_has_box: bool = False
    """Whether any view of the scan's screening has a box, in any split."""

    @cached_property
    def name(self) -> ScanName:
        """The scan's subject, view, screening and listed items."""
        return self.explicit_name or parse_name(self.id)

    @property
    def objects(self) -> list[AnnotatedObject]:
        """The annotations as a new list of plain Python values."""
        rows = zip(self.labels.tolist(), self.boxes_xyxy.tolist(), self.difficult.tolist(), strict=True)
        return [AnnotatedObject(label, tuple(box_xyxy), difficult) for label, box_xyxy, difficult in rows]

    @property
    def carries(self) -> bool | None:
        """Whether the subject carried an item in this screening, annotated or not. None if unknown."""
        if len(self.labels) or self.session_has_box:
            return True
        return self.name.carries

    @property
    def is_empty(self) -> bool:
        """Whether the scan has no box and its subject is not a known carrier."""
        return not self.carries

    @property
    def carried_items(self) -> list[CarriedItem]:
        """The items that the file name or people table lists as carried, regardless of the boxes."""
        if not self.name.carries:
            return []
        item_names = [item_name for item_name, _orientation in self.name.items]
        body_regions = self.name.places[: len(item_names)]
        return [CarriedItem(name, region) for name, region in zip_longest(item_names, body_regions, fillvalue="")]


def sample_records(records: Iterable[ScanRecord], count: int | None = None) -> list[ScanRecord]:
    """Returns a deterministic pseudo-random sample: the first `count` records in fingerprint order, or all of them."""
    return sorted(records, key=lambda record: record.fingerprint)[:count]


def propagate_session_boxes(records: Sequence[ScanRecord], boxed_sessions: Collection[str] = ()) -> list[ScanRecord]:
    """Returns copies of `records` with `session_has_box` set.

    Args:
      records: the scans of any number of screenings.
      boxed_sessions: the screenings that have a box in a scan outside `records`.
    """
    sessions_with_box = {record.name.session for record in records if len(record.labels)}
    sessions_with_box.update(boxed_sessions)
    sessions_with_box.discard("")
    return [replace(record, session_has_box=record.name.session in sessions_with_box) for record in records]
