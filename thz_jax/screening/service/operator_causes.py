"""Translates the causes of the log and of error responses into short sentences for the operator's screen."""

import re

from thz_jax.inference.result import UNREADABLE
from thz_jax.screening.records import ViewRecord

_TEXT_BY_CAUSE_PATTERN = {  # the first match applies
    r"the scan repeats": "The scanner sent the same scan again",
    r"cannot clear any scan": "The model cannot clear anybody",
    r"--scan-size|resolution is too low": "The scan has the wrong size",
    r"the image is blank": "The scan is empty",
    r"in colour|false colour|tone curve": "The scan has the wrong colours",
    r"upside down": "The scan is upside down",
    r"does not show a person": "The person is not in the usual position",
    r"truncated": "The scan is cut off",
    r"corrupt near|damage|blank rows|occluded|blacked out": "Part of the scan is damaged",
    r"blurred|less fine texture": "The scan is blurred",
    r"darker": "The scan is too dark",
    r"brighter": "The scan is too bright",
    r"noisier|sharper|more fine texture": "The scan is too grainy",
}
_TEXT_BY_STATUS = {
    400: "The scans did not arrive in full",
    401: "The scanner is not authorized",
    403: "The scanner is not authorized",
    408: "The scans did not arrive in time",
    413: "The scans are too large",
    500: "The screening failed",
    503: "The service could not take the scans",
    504: "The verdict took too long",
}


def describe_view_cause(view: ViewRecord) -> str | None:
    """Returns why `view` cannot be clear, or None if it has no cause."""
    if view.verdict == UNREADABLE:
        return "The scan could not be read"
    if not view.cause:
        return None
    texts = (text for pattern, text in _TEXT_BY_CAUSE_PATTERN.items() if re.search(pattern, view.cause))
    return next(texts, "The scan looks unusual")


def describe_rejection(status: int) -> str:
    """Returns why a request with this HTTP status code got no verdict."""
    return _TEXT_BY_STATUS.get(status, "The scanner sent a faulty request")
