"""Handles `POST /screenings`: reads the form, waits for the verdict, and maps exceptions to logged rejections."""

import asyncio
import contextlib
import time
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from thz_jax.screening.log import IdempotencyConflictError
from thz_jax.screening.service import schemas
from thz_jax.screening.service.attempts import Attempt, AttemptTracker
from thz_jax.screening.service.batch_worker import BatchWorker, ScanTooLargeError, ScreeningResult
from thz_jax.screening.service.log_maintenance import LogMaintainer
from thz_jax.screening.service.settings import ServiceSettings
from thz_jax.screening.service.upload import ID_PATTERN, ScreeningUpload

_ATTEMPT_SCOPE_KEY = "thz.attempt"
_RETRYABLE_STATUSES = (400, 408, 500, 503, 504)
_FINGERPRINT_TIMEOUT_S = 1.0
_REJECTION_WRITE_TIMEOUT_S = 2.0


class RequestHandler:
    """Submits screening requests to `worker`. It runs only on the server's event loop, and so needs no lock."""

    def __init__(self, worker: BatchWorker, log_maintainer: LogMaintainer, settings: ServiceSettings) -> None:
        self.worker = worker
        self.attempt_tracker = AttemptTracker()
        self._log_maintainer = log_maintainer
        self._settings = settings
        self._pending_count = 0
        worker.metrics.pending_requests.set_function(lambda: self._pending_count)

    @property
    def is_ready(self) -> bool:
        """Whether a request that arrives now can get a verdict."""
        return not (self._find_unavailability_cause() or self.worker.log.write_error)

    def get_warnings(self) -> dict[str, str]:
        """Returns the active warnings for the operator. The keys are the `kind` values of the metric `thz_warning`."""
        warnings = {}
        if file_error := self.worker.log.find_file_error():
            warnings["log"] = f"Nobody can be screened: {file_error}. Move it back, or restart the service."
        elif write_error := self.worker.log.write_error:
            warnings["log"] = f"Nobody can be screened, because the log cannot be written: {write_error}"
        if self._is_queue_full():
            warnings["busy"] = f"The queue is full, with {self._pending_count} requests. Further ones are rejected."
        return warnings | self.worker.get_warnings()

    def describe_request_body(self) -> dict[str, Any]:
        """Returns the OpenAPI `requestBody`. FastAPI cannot derive it, since the views are only known at startup."""
        file_schema = {"type": "string", "format": "binary", "contentMediaType": "application/octet-stream"}
        id_schema = {
            "type": "string",
            "pattern": ID_PATTERN,
            "description": "An idempotency key, with which the request can be retried safely.",
        }
        properties = dict.fromkeys(self.worker.model_manager.view_names, file_schema) | {"id": id_schema}
        form_schema = {"type": "object", "properties": properties}
        return {"required": True, "content": {"multipart/form-data": {"schema": form_schema}}}

    async def handle_screening(self, request: Request) -> schemas.Screening:
        """Returns the screening for `request`, or raises `HTTPException`. Either result is logged and tracked."""
        attempt: Attempt = request.scope[_ATTEMPT_SCOPE_KEY]
        start_s = time.monotonic()
        unavailability_cause = self._find_unavailability_cause()
        upload = ScreeningUpload(self.worker.model_manager.view_names, keep_files=not unavailability_cause)
        try:
            if unavailability_cause:
                # The fingerprint tells a retry of this request from a new person.
                with contextlib.suppress(HTTPException, ClientDisconnect):
                    await _read_upload(upload, request, _FINGERPRINT_TIMEOUT_S)
                raise HTTPException(503, unavailability_cause, {"Retry-After": "1"})
            (screening, is_new), files = await self._submit_and_wait(upload, request)
        except Exception as error:
            http_error = self._to_http_exception(error)
            await self._record_rejection(attempt, upload, http_error)
            raise http_error from None
        self.attempt_tracker.mark_completed(attempt, screening, is_new, files)
        self.worker.metrics.request_latency.observe(time.monotonic() - start_s)
        return schemas.Screening.from_record(screening)

    def _is_queue_full(self) -> bool:
        return self._pending_count >= self._settings.max_waiting

    def _find_unavailability_cause(self) -> str:
        """Returns why a request must get status 503, or "". After a failed write, the next request tries again."""
        if not self.worker.is_ready:
            return "the model is not ready"
        if self._is_queue_full():
            return f"the service is busy: {self._pending_count} screenings are pending"
        return self.worker.log.find_file_error()

    async def _submit_and_wait(
        self, upload: ScreeningUpload, request: Request
    ) -> tuple[ScreeningResult, dict[str, bytes]]:
        """Returns the worker's result, and the scans by view name."""
        deadline_s = asyncio.get_running_loop().time() + self._settings.timeout_s
        self._pending_count += 1
        try:
            await _read_upload(upload, request, min(self._settings.upload_timeout_s, self._settings.timeout_s))
            files = upload.pop_files()
            async with asyncio.timeout_at(deadline_s):
                return await asyncio.wrap_future(self.worker.submit(files, upload.screening_id)), files
        finally:
            self._pending_count -= 1

    async def _record_rejection(self, attempt: Attempt, upload: ScreeningUpload, error: HTTPException) -> None:
        """Returns once the rejection is in the log. If the log is failing, it is written when that recovers."""
        run_id = self._log_maintainer.add_rejection(error.status_code, error.detail)
        fingerprint = upload.get_fingerprint() if error.status_code in _RETRYABLE_STATUSES else None
        self.attempt_tracker.mark_rejected(attempt, error.status_code, run_id, fingerprint)
        self.worker.metrics.errors.labels(error.status_code).inc()
        if not (self.worker.log.write_error or self.worker.log.find_file_error()):
            await asyncio.wait([asyncio.wrap_future(run_id)], timeout=_REJECTION_WRITE_TIMEOUT_S)

    def _to_http_exception(self, error: Exception) -> HTTPException:
        match error:
            case HTTPException(status_code=413):
                return HTTPException(413, f"the scans are larger than {self._settings.max_mb:g} MB")
            case HTTPException():
                return error
            case ScanTooLargeError():
                return HTTPException(413, str(error))
            case IdempotencyConflictError():
                return HTTPException(409, str(error))
            case TimeoutError():
                return HTTPException(504, f"there was no verdict within {self._settings.timeout_s:g} seconds")
            case ClientDisconnect():
                return HTTPException(400, "the upload of the scans was interrupted")
            case _:
                return HTTPException(500, f"the screening failed: {error}")


async def _read_upload(upload: ScreeningUpload, request: Request, timeout_s: float) -> None:
    try:
        async with asyncio.timeout(timeout_s):
            await upload.read_form(request)
    except TimeoutError:
        detail = f"the scans did not arrive within {timeout_s:g} seconds"
        raise HTTPException(408, detail, {"Connection": "close"}) from None


class AttemptMiddleware:
    """Tracks every attempt to screen, before routing and authorization, so that each one ends a clear verdict.

    An attempt that does not reach `RequestHandler.handle_screening` is not authorized, and is not written to the log.
    """

    def __init__(self, app: ASGIApp, handler: RequestHandler) -> None:
        self._app = app
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] not in ("POST", "PUT") or scope["path"].strip("/") != "screenings":
            await self._app(scope, receive, send)
            return
        tracker = self._handler.attempt_tracker
        attempt = scope[_ATTEMPT_SCOPE_KEY] = tracker.start_attempt()

        async def track_and_send(message: Message) -> None:
            if message["type"] == "http.response.start" and attempt.is_pending:
                tracker.mark_unauthorized(attempt, message["status"])
                self._handler.worker.metrics.errors.labels(message["status"]).inc()
            await send(message)

        await self._app(scope, receive, track_and_send)
