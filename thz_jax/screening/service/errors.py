"""The service's error responses: their OpenAPI descriptions, and the handlers that map exceptions to them."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from thz_jax.screening.log import InvalidResolutionError, StaleRevisionError
from thz_jax.screening.log_database import LOG_ERRORS
from thz_jax.screening.service import schemas

_ERROR_DESCRIPTIONS = {
    400: "The request body is malformed.",
    401: "The token is missing or invalid.",
    403: "The request is cross-site.",
    404: "The screening does not exist.",
    408: "The upload did not finish in time.",
    409: "The id is already used for different scans.",
    415: "The request is not multipart/form-data.",
    422: "A field is unknown, repeated or invalid.",
    500: "The model or the log failed.",
    503: "The model is not ready, too many requests are pending, or the log was moved.",
    504: "The request timed out.",
}


def describe_errors(*status_codes: int) -> dict[int | str, dict[str, Any]]:
    """Returns the OpenAPI `responses` for these error status codes."""
    return {code: {"model": schemas.Refusal, "description": _ERROR_DESCRIPTIONS[code]} for code in status_codes}


def add_error_handlers(app: FastAPI) -> None:
    """Makes `app` answer every expected exception with JSON that has a string `detail`."""
    for error_type in LOG_ERRORS:
        app.add_exception_handler(error_type, lambda _, error: JSONResponse({"detail": str(error)}, 500))
    app.add_exception_handler(InvalidResolutionError, lambda _, error: JSONResponse({"detail": str(error)}, 422))
    app.add_exception_handler(StaleRevisionError, _handle_stale_revision)
    app.add_exception_handler(RequestValidationError, _handle_validation_error)


def _handle_stale_revision(_: Request, error: Exception) -> JSONResponse:
    assert isinstance(error, StaleRevisionError)
    conflict = schemas.RevisionConflict(detail=str(error), current=schemas.build_entry(error.current))
    return JSONResponse(conflict.model_dump(mode="json"), 409)


def _handle_validation_error(_: Request, error: Exception) -> JSONResponse:
    """Returns status 422. FastAPI's default handler echoes the input, and fails if that is not serializable."""
    assert isinstance(error, RequestValidationError)
    if isinstance(error.body, bytes):
        return JSONResponse({"detail": "send JSON, with the header 'Content-Type: application/json'"}, 422)
    messages = []
    for field_error in error.errors():
        location = ".".join(map(str, field_error["loc"]))
        messages.append(f"{location!r:.60}: {field_error['msg']}")
    return JSONResponse({"detail": "; ".join(messages)}, 422)
