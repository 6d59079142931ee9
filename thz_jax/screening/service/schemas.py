"""The JSON request and response bodies of the service.

The class names are public: they are the schema names in the OpenAPI document, and so the types of generated clients.
Response schemas allow additional properties, so that such a client accepts the fields that a later version adds.
"""

from datetime import datetime
from typing import Annotated, Any, Literal, Self

from fastapi import Query
from pydantic import AwareDatetime, BaseModel, Field, StrictBool, StrictInt, model_validator

from thz_jax.inference.result import Verdict
from thz_jax.screening.people import PersonVerdict
from thz_jax.screening.records import (
    REJECTED,
    EntryRecord,
    ModelInfo,
    RejectionRunRecord,
    Resolution,
    ScreeningRecord,
    ViewRecord,
)
from thz_jax.screening.service.body_regions import get_body_region_name
from thz_jax.screening.service.operator_causes import describe_rejection, describe_view_cause
from thz_jax.structures.schema import Schema

DEFAULT_PAGE_LIMIT = 50
PageLimit = Annotated[int, Query(ge=1, le=500, description="The maximum number of entries to return.")]
PageOffset = Annotated[int, Query(ge=0, lt=2**63, description="The number of entries to skip.")]
_Note = Annotated[str, Field(max_length=1000)]


class Alarm(BaseModel):
    """A detection whose score reaches the threshold."""

    name: str = Field(description="The class name.")
    full_name: str
    score: float
    box_xyxy: list[float] = Field(description="Left, top, right and bottom, in the scan's pixels.")
    outline_xyxy: list[float] = Field(description="The box mapped to the generic body outline of 335 × 880 pixels.")
    place: str = Field(
        description="The body region, such as 'left thigh', by the person's own left and right. "
        "Empty for views other than front and back."
    )


class View(BaseModel):
    """The result for one scan."""

    verdict: Verdict
    cause: str | None = Field(description="Why the view cannot be clear, whether or not it has an alarm.")
    operator_cause: str | None = Field(description="The cause as the operator's screen words it.")
    alarms: list[Alarm]

    @classmethod
    def from_record(cls, record: ViewRecord) -> Self:
        alarms = [
            Alarm(**dict(alarm), place=get_body_region_name(record.name, alarm.outline_xyxy)) for alarm in record.alarms
        ]
        return cls(
            verdict=record.verdict,
            cause=record.cause or None,
            operator_cause=describe_view_cause(record),
            alarms=alarms,
        )


class Model(BaseModel):
    """The model that produces the verdicts."""

    name: str
    checksum: str = Field(description="The CRC-32 of the weights, which distinguishes models with the same name.")
    mode: str
    threshold: float = Field(description="The minimum score of an alarm.")

    @classmethod
    def from_model_info(cls, model_info: ModelInfo) -> Self:
        return cls(
            name=model_info.model,
            checksum=f"{model_info.weights_crc32:08x}",
            mode=model_info.mode,
            threshold=model_info.operating_point.threshold,
        )


class Outcome(BaseModel):
    """How a case was closed, or the result of searching a clear person."""

    time: datetime
    resolution: Resolution
    found: bool | None = Field(description="Whether the search found an object. Null if there was no search.")
    note: str


class _EntryFields(BaseModel):
    id: str
    label: str = Field(description="The name on the operator's screen, such as 'No. 5'.")
    time: datetime
    outcome: Outcome | None = Field(description="The latest outcome, unless it was withdrawn.")
    revision: int = Field(description="The number of outcomes and withdrawals.")
    is_open: bool = Field(description="Whether this is a case that no outcome has closed.")


class Screening(_EntryFields):
    """One person's pass through the scanner."""

    number: int = Field(description="The sequence number in the log.")
    verdict: PersonVerdict = Field(description="Only 'clear' means that nothing was detected.")
    views: dict[str, View]
    missing: list[str] = Field(description="The required views that were not sent.")
    model: Model

    @classmethod
    def from_record(cls, record: ScreeningRecord) -> Self:
        # `predict --watch` may have written to the same log, and its views can be unnamed.
        views = {view.name or f"view{number}": View.from_record(view) for number, view in enumerate(record.views, 1)}
        return cls(
            **_get_entry_fields(record),
            label=f"No. {record.number}",
            number=record.number,
            verdict=record.verdict,
            views=views,
            missing=list(record.missing),
            model=Model.from_model_info(record.model),
        )


class Rejection(BaseModel):
    """The length of a run of rejected requests, and the response to its last one."""

    count: int
    last_time: datetime
    status: int
    detail: str
    operator_cause: str = Field(description="The cause as the operator's screen words it.")


class RejectionRun(_EntryFields):
    """Consecutive screening requests that got an error response. It has every field of a screening."""

    number: None = None
    verdict: Literal["REJECTED"] = REJECTED
    views: dict[str, View] = {}
    missing: list[str] = []
    model: None = None
    rejection: Rejection

    @classmethod
    def from_record(cls, record: RejectionRunRecord) -> Self:
        rejection = Rejection(
            count=record.request_count,
            last_time=record.last_time,
            status=record.status,
            detail=record.detail,
            operator_cause=describe_rejection(record.status),
        )
        return cls(**_get_entry_fields(record), label=f"No. {record.display_number}", rejection=rejection)


Entry = Screening | RejectionRun


def build_entry(record: EntryRecord) -> Entry:
    """Returns the response body for a screening or a run of rejected requests."""
    return Screening.from_record(record) if isinstance(record, ScreeningRecord) else RejectionRun.from_record(record)


def _get_entry_fields(record: EntryRecord) -> dict[str, Any]:
    return record.model_dump(include={"id", "time", "outcome", "revision", "is_open"})


class CasePage(BaseModel):
    """A page of cases, oldest first."""

    total: int = Field(description="The number of cases on all pages.")
    cases: list[Entry]


class Search(Schema):
    """The request body that records an outcome."""

    found: StrictBool | None = Field(None, description="Whether the search found an object. Required for a search.")
    note: _Note = ""
    resolution: Resolution = Field("searched", description="'rescanned' cannot close an ALARM.")
    expected_revision: StrictInt | None = Field(
        None, ge=0, description="If the screening's revision differs, nothing is recorded, and the status is 409."
    )

    @model_validator(mode="after")
    def _check_found(self) -> Self:
        if self.resolution == "searched" and self.found is None:
            raise ValueError("found is required for the resolution 'searched'")
        if self.resolution != "searched" and self.found:
            raise ValueError(f"found can be true only for the resolution 'searched', got {self.resolution!r}")
        return self


class CaseSelection(Schema):
    """The request body that closes many cases. It requires `ids`, `until`, or both."""

    ids: list[str] | None = Field(None, description="Only the cases with these ids.")
    until: AwareDatetime | None = Field(None, description="Only the cases before this time.")
    note: _Note = ""

    @model_validator(mode="after")
    def _check_selection(self) -> Self:
        if self.ids is None and self.until is None:
            raise ValueError("ids or until is required, so that a case that nobody has seen stays open")
        return self


class ClosedCases(BaseModel):
    """The result of closing many cases."""

    closed: int = Field(description="The number of cases that were open, and are now closed.")


class Health(BaseModel):
    """The status of the service."""

    ready: bool
    model: Model | None = Field(description="Null until the first model is compiled.")
    views: list[str] = Field(description="The file fields of a screening request.")
    warnings: list[str]


class Refusal(BaseModel):
    """The error response."""

    detail: str


class RevisionConflict(Refusal):
    """The error response if another outcome came first."""

    current: Entry
