"""The query parameters that select a time range and a time zone, and the division of a range into chart periods."""

import itertools
import math
import time
import zoneinfo
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from typing import Annotated, NamedTuple

from fastapi import HTTPException, Query

from thz_jax.screening.log_queries import TimeRange

_HOUR_S = 3600
_DAY_S = 86400
_MAX_DAY_PERIODS = 92
_MIN_TIME = datetime(1970, 1, 2, tzinfo=UTC)  # the conversion of an earlier local time fails on Windows
_MAX_TIME = datetime(2900, 1, 1, tzinfo=UTC)


class RangeQuery(NamedTuple):
    time_range: TimeRange
    """A bound that the request omits is infinite."""
    zone: tzinfo | None
    """None stands for the system's time zone."""


def parse_range_query(
    since: Annotated[datetime | None, Query(description="The start of the range, inclusive.")] = None,
    until: Annotated[datetime | None, Query(description="The end of the range, exclusive.")] = None,
    hours: Annotated[
        float | None, Query(gt=0, le=100_000, description="In place of `since`: the length of the range.")
    ] = None,
    zone_name: Annotated[
        str | None,
        Query(alias="timezone", description="An IANA name, such as Europe/Berlin. The default is the service's."),
    ] = None,
    utc_offset_s: Annotated[
        int | None, Query(gt=-_DAY_S, lt=_DAY_S, description="In place of `timezone`: a fixed offset.")
    ] = None,
) -> RangeQuery:
    """A FastAPI dependency. A time without a UTC offset is in the selected time zone."""
    zone = None if utc_offset_s is None else timezone(timedelta(seconds=utc_offset_s))
    time_zone = _load_time_zone(zone_name) if zone_name else zone
    since_s = _to_unix_time(since, time_zone) if since else -math.inf
    until_s = _to_unix_time(until, time_zone) if until else math.inf
    if hours is not None:
        if since:
            raise HTTPException(422, "since and hours are mutually exclusive")
        until_s = until_s if until else round(time.time(), 6)
        since_s = max(until_s - hours * _HOUR_S, _MIN_TIME.timestamp())
    if since_s > until_s:
        raise HTTPException(422, f"since must not be after until, got {since} and {until}")
    return RangeQuery(TimeRange(since_s, until_s), time_zone)


def _load_time_zone(name: str) -> tzinfo:
    try:
        return zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        raise HTTPException(422, f"timezone must be an IANA name such as Europe/Berlin, got {name[:40]!r}") from None


def _to_unix_time(value: datetime, zone: tzinfo | None) -> float:
    """Converts `value`, clamped to the years in which date arithmetic cannot overflow."""
    value = value if value.tzinfo else value.replace(tzinfo=zone)
    if value.replace(tzinfo=UTC) < _MIN_TIME:
        return _MIN_TIME.timestamp()
    return (_MAX_TIME if value.replace(tzinfo=UTC) > _MAX_TIME else value).timestamp()


def choose_period_s(time_range: TimeRange) -> int:
    """Returns the nominal duration of one bar of the chart for a finite range."""
    duration_s = round(time_range.until_s - time_range.since_s)
    if duration_s <= 2 * _HOUR_S:
        return 300
    if duration_s <= 48 * _HOUR_S:
        return _HOUR_S
    return _DAY_S * math.ceil(duration_s / _DAY_S / _MAX_DAY_PERIODS)


def split_into_periods(time_range: TimeRange, period_s: int, zone: tzinfo | None) -> list[TimeRange]:
    """Divides a finite range at the multiples of `period_s` on the local clock, so its ends can be shorter periods."""
    since_s, until_s = time_range
    boundaries_s = itertools.takewhile(lambda time_s: time_s < until_s, _iter_boundaries_s(since_s, period_s, zone))
    inner_boundaries_s = [time_s for time_s in boundaries_s if time_s > since_s]
    return list(itertools.starmap(TimeRange, itertools.pairwise([since_s, *inner_boundaries_s, until_s])))


def _iter_boundaries_s(since_s: float, period_s: int, zone: tzinfo | None) -> Iterator[float]:
    """Yields the Unix times at which periods start, from the one that contains `since_s`."""
    local_since = datetime.fromtimestamp(since_s, zone)
    if period_s < _DAY_S:
        seconds_into_period = (60 * local_since.minute + local_since.second) % period_s
        return itertools.count(math.floor(since_s) - seconds_into_period, period_s)
    # Calendar arithmetic, since a day has 23 or 25 hours when daylight saving time starts or ends.
    midnight = local_since.replace(hour=0, minute=0, second=0, microsecond=0)
    return ((midnight + timedelta(seconds=offset_s)).timestamp() for offset_s in itertools.count(0, period_s))
