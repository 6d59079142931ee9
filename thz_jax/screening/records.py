"""The records that the screening log stores. None contains pixels of a scan.

The field names are stored: they are keys of the JSON in the log and in `model.json`, or columns of the log.
"""

import hashlib
from collections.abc import Mapping
from datetime import datetime
from typing import ClassVar, Final, Literal, Self

from tfds_thz.classes import get_display_names
from tfds_thz.files.sources import compute_digest
from thz_jax.inference import drawing
from thz_jax.inference.model import Model
from thz_jax.inference.model_file import compute_weights_checksum
from thz_jax.inference.result import ScanResult, Verdict
from thz_jax.metrics.operating_point import OperatingPoint
from thz_jax.screening.people import PersonVerdict
from thz_jax.structures.schema import Schema

Box = tuple[float, float, float, float]
Resolution = Literal["searched", "rescanned", "bulk_closed"]
REJECTED: Final = "REJECTED"
"""Takes the place of the verdict in a run of rejected requests."""


class ModelInfo(Schema):
    """The model and inference settings that produced a verdict. This is also the content of `model.json`."""

    format_version: Literal[1] = 1
    model: str
    """The model's name."""
    weights_crc32: int
    classes: tuple[str, ...]
    mode: str
    precision: str
    operating_point: OperatingPoint

    @classmethod
    def from_model(cls, model: Model) -> Self:
        """Describes `model`. The checksum reads all weights, so call this once per model."""
        return cls(
            model=model.name,
            weights_crc32=compute_weights_checksum(model.variables),
            classes=model.classes,
            mode=model.mode,
            precision=model.precision,
            operating_point=model.operating_point,
        )

    @property
    def display_name(self) -> str:
        """The name with the checksum, which distinguishes the models of a run directory before and after resuming."""
        return f"{self.model} {self.weights_crc32:08x}"


class AlarmRecord(Schema):
    """A detection whose score reaches the threshold."""

    name: str
    """The class name, such as "CK"."""
    full_name: str
    """The display name of the class, such as "ceramic knife (CK)"."""
    score: float
    box_xyxy: Box
    """The box in the scan's pixels."""
    outline_xyxy: Box
    """The box mapped to the generic body outline, in pixels of `drawing.OUTLINE_WH`."""


class ViewRecord(Schema):
    """The result for one scan of a screening."""

    name: str
    """The view name, such as "front", or "" if it is unknown."""
    verdict: Verdict
    cause: str = ""
    """Why the view cannot be clear, or ""."""
    alarms: tuple[AlarmRecord, ...] = ()

    @classmethod
    def from_result(cls, name: str, result: ScanResult) -> Self:
        """Builds the record of the view `name`. `result` must include its pixels, as those of `Model.judge` do."""
        alarms = result.alarms
        display_names = get_display_names(result.classes)
        outline_boxes_xyxy = []
        if result.pixels is not None and len(alarms):
            outline_boxes_xyxy = drawing.map_alarms_to_outline(result, result.pixels).tolist()
        alarm_records = tuple(
            AlarmRecord(
                name=result.classes[label],
                full_name=display_names[label],
                score=score,
                box_xyxy=box_xyxy,
                outline_xyxy=outline_xyxy,
            )
            for label, score, box_xyxy, outline_xyxy in zip(
                alarms.labels, alarms.scores.tolist(), alarms.boxes_xyxy.tolist(), outline_boxes_xyxy, strict=True
            )
        )
        return cls(name=name, verdict=result.verdict, cause=result.cause, alarms=alarm_records)


class OutcomeRecord(Schema):
    """How a case was closed, or the result of searching a clear person."""

    time: datetime
    resolution: Resolution
    found: bool | None
    """Whether the search found an object, or None if there was no search."""
    note: str = ""


class _EntryFields(Schema):
    """The fields that a screening and a run of rejected requests share."""

    number: int
    """The sequence number among the log's entries of this type, from 1."""
    id: str
    time: datetime
    outcome: OutcomeRecord | None = None
    """The most recent outcome, unless it was withdrawn."""
    revision: int = 0
    """The number of outcomes and withdrawals."""
    is_open: bool = False
    """Whether the entry is a case that no outcome has closed."""


class ScreeningRecord(_EntryFields):
    """One person's pass through the scanner."""

    verdict: PersonVerdict
    views: tuple[ViewRecord, ...]
    missing: tuple[str, ...]
    """The names of the missing views, with "" for a view whose name is unknown."""
    model: ModelInfo
    digest: str
    """The digest of the scans, which distinguishes a retry from a different request with the same id."""


class RejectionRunRecord(_EntryFields):
    """Consecutive screening requests that got an error response. `status` and `detail` are those of the last one."""

    verdict: ClassVar[str] = REJECTED
    views: ClassVar[tuple[ViewRecord, ...]] = ()
    request_count: int
    last_time: datetime
    status: int
    detail: str

    @property
    def display_number(self) -> str:
        """The number with a prefix that distinguishes it from a screening's, such as "R2"."""
        return f"R{self.number}"


EntryRecord = ScreeningRecord | RejectionRunRecord


def compute_scans_digest(files: Mapping[str, bytes]) -> str:
    """Returns a digest of `files`, which maps view names to file contents. It does not depend on their order."""
    return compute_digest(*(f"{name}\0{hashlib.sha256(files[name]).hexdigest()}" for name in sorted(files)))
