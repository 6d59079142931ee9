"""The routes that count, list and export the entries of a time range."""

import math
import time
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Query
from fastapi.responses import StreamingResponse

from thz_jax.screening import log_csv, log_queries
from thz_jax.screening.log import ScreeningLog, to_datetime
from thz_jax.screening.log_queries import COUNT_CONDITIONS, TimeRange
from thz_jax.screening.service import schemas
from thz_jax.screening.service.errors import describe_errors
from thz_jax.screening.service.time_ranges import RangeQuery, choose_period_s, parse_range_query, split_into_periods

_RangeDependency = Annotated[RangeQuery, Depends(parse_range_query)]


class _CsvResponse(StreamingResponse):
    media_type = "text/csv"


def create_history_router(log: ScreeningLog) -> APIRouter:
    """Returns the routes. `log` is a read-only connection, so that a query over a month delays no verdict."""
    router = APIRouter(tags=["screenings"])

    @router.get("/screenings.csv", response_class=_CsvResponse, responses=describe_errors(422))
    def export_log(query: _RangeDependency, rows: log_csv.RowUnit | None = None) -> _CsvResponse:
        """Returns the log as CSV.

        Without parameters it has a row for each view, with times in UTC. With any parameter it is for spreadsheets: it
        has a byte order mark, local times and the runs of rejected requests.
        """
        if rows is None and query == RangeQuery(TimeRange(), zone=None):
            return _CsvResponse(log.iter_csv_chunks())
        entries = log_queries.iter_entries(log, query.time_range)
        return _CsvResponse(log_csv.iter_spreadsheet_csv(entries, rows or "views", query.zone))

    @router.get("/overview", include_in_schema=False)
    def get_overview(query: _RangeDependency) -> dict[str, Any]:
        time_range = _replace_infinite_bounds(query.time_range, log)
        period_s = choose_period_s(time_range)
        with log.transaction():
            periods = [
                {"start": to_datetime(period.since_s), "end": to_datetime(period.until_s)}
                | log_queries.count_entries(log, period)
                for period in split_into_periods(time_range, period_s, query.zone)
            ]
        return {
            "since": to_datetime(time_range.since_s),
            "until": to_datetime(time_range.until_s),
            "total": {name: sum(period[name] for period in periods) for name in COUNT_CONDITIONS},
            "period_s": period_s,
            "periods": periods,
        }

    @router.get("/history", include_in_schema=False)
    def list_history(
        query: _RangeDependency,
        count_name: Annotated[str, Query(alias="filter")] = "all",
        limit: schemas.PageLimit = schemas.DEFAULT_PAGE_LIMIT,
        offset: schemas.PageOffset = 0,
    ) -> dict[str, Any]:
        if count_name not in ("all", *COUNT_CONDITIONS):
            raise HTTPException(422, f"filter must be one of all, {', '.join(COUNT_CONDITIONS)}")
        page = log_queries.list_entries(
            log, query.time_range, None if count_name == "all" else count_name, limit, offset
        )
        return {"total": page.total, "entries": [schemas.build_entry(record) for record in page.entries]}

    return router


def _replace_infinite_bounds(time_range: TimeRange, log: ScreeningLog) -> TimeRange:
    """Returns `time_range` with the present for an omitted end, and the oldest entry's time for an omitted start."""
    since_s, until_s = time_range
    if until_s == math.inf:
        until_s = max(since_s, time.time())
    if since_s == -math.inf:
        since_s = min(log_queries.find_first_entry_time_s(log) or until_s, until_s)
    return TimeRange(since_s, until_s)
