"""The routes that screen a person, list the cases, and record their outcomes."""

import math
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request

from thz_jax.screening import log_queries
from thz_jax.screening.log import ScreeningLog
from thz_jax.screening.records import EntryRecord
from thz_jax.screening.service import schemas
from thz_jax.screening.service.errors import describe_errors
from thz_jax.screening.service.request_handler import RequestHandler


def create_case_router(handler: RequestHandler, lane_reader: ScreeningLog, history_reader: ScreeningLog) -> APIRouter:
    """Returns the routes. The readers are read-only connections, for queries of constant and of growing cost."""
    router = APIRouter(tags=["screenings"])
    writer = handler.worker.log
    screening_errors = describe_errors(400, 408, 409, 415, 422, 500, 503, 504)
    screening_errors[413] = {"description": "The request or a scan is too large."}
    outcome_errors = describe_errors(400, 404, 422, 500)
    outcome_errors[409] = {"model": schemas.RevisionConflict, "description": "Another outcome came first."}

    @router.post(
        "/screenings", responses=screening_errors, openapi_extra={"requestBody": handler.describe_request_body()}
    )
    async def screen_person(request: Request) -> schemas.Screening:
        """Runs the model on one person's views. The result is committed to the log before the response is sent."""
        return await handler.handle_screening(request)

    @router.get("/screenings/{id}", responses=describe_errors(404, 422))
    def get_screening(id: str) -> schemas.Entry:
        """Returns a screening, or a run of rejected requests, from the log."""
        return _to_response_or_404(lane_reader.get_entry(id))

    @router.post("/screenings/{id}/outcome", responses=outcome_errors)
    def record_outcome(id: str, search: schemas.Search) -> schemas.Entry:
        """Records an outcome, which closes the case. A later call supersedes an earlier one."""
        record = writer.add_outcome(
            id, search.found, search.note, resolution=search.resolution, expected_revision=search.expected_revision
        )
        if record and search.resolution == "searched":
            handler.worker.metrics.outcomes.labels("yes" if search.found else "no").inc()
        return _to_response_or_404(record)

    @router.delete("/screenings/{id}/outcome", responses=outcome_errors)
    def withdraw_outcome(id: str, expected_revision: Annotated[int | None, Query(ge=0)] = None) -> schemas.Entry:
        """Withdraws the outcome by a new row in the log, which reopens the case."""
        return _to_response_or_404(writer.withdraw_outcome(id, expected_revision))

    @router.get("/cases", responses=describe_errors(422))
    def list_cases(
        state: log_queries.CaseState = "open",
        limit: schemas.PageLimit = schemas.DEFAULT_PAGE_LIMIT,
        offset: schemas.PageOffset = 0,
    ) -> schemas.CasePage:
        """Returns a page of the cases, oldest first, with their total count."""
        page = log_queries.list_cases(lane_reader if state == "open" else history_reader, state, limit, offset)
        return schemas.CasePage(total=page.total, cases=[schemas.build_entry(record) for record in page.entries])

    @router.post("/cases/close", responses=describe_errors(400, 422, 500))
    def close_cases(selection: schemas.CaseSelection) -> schemas.ClosedCases:
        """Closes the selected open cases without a search, each with the resolution `bulk_closed`."""
        until_s = selection.until.timestamp() if selection.until else math.inf
        return schemas.ClosedCases(closed=writer.close_cases(selection.ids, until_s, selection.note))

    return router


def _to_response_or_404(record: EntryRecord | None) -> schemas.Entry:
    if record is None:
        raise HTTPException(404, "the log has no screening with this id")
    return schemas.build_entry(record)
