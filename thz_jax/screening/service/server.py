"""A running service, which owns the listening socket, the log, the worker thread and the server thread."""

import contextlib
import socket
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Self

import uvicorn

from tfds_thz.errors import InputError
from tfds_thz.logs import get_logger
from thz_jax.inference.model import Model
from thz_jax.screening.log import ScreeningLog
from thz_jax.screening.service.app import create_app
from thz_jax.screening.service.auth import SECURITY_HEADERS
from thz_jax.screening.service.batch_worker import BatchWorker
from thz_jax.screening.service.log_maintenance import LogMaintainer, load_drift_state
from thz_jax.screening.service.metrics import ServiceMetrics
from thz_jax.screening.service.model_manager import ModelManager, resolve_view_names
from thz_jax.screening.service.request_handler import RequestHandler
from thz_jax.screening.service.settings import ServiceSettings

logger = get_logger(__name__)

KEEP_ALIVE_TIMEOUT_S = 3600
"""Longer than the time between two people, since many clients do not retry a POST on a closed connection."""
_LOG_BUSY_TIMEOUT_S = 5.0


class Service:
    """The HTTP screening service, running in a background thread. Create one with `thz_jax.start_service`.

    It listens once it is constructed, and is ready after the first `reload`. As a context manager it stops on exit.

    Attributes:
      url: the base URL, such as "http://127.0.0.1:8000", at which the operator's screen is served.
    """

    url: str

    def __init__(self, load_model: Callable[[], Model], settings: ServiceSettings) -> None:
        self._model_manager = ModelManager(load_model, settings.views)
        view_names = self._model_manager.view_names
        mirrored_views = resolve_view_names(settings.mirrored) if settings.mirrored else ()
        if not set(mirrored_views) <= set(view_names):
            raise InputError(
                f"each mirrored view must be one of {', '.join(view_names)}, got {', '.join(mirrored_views)}"
            )
        with contextlib.ExitStack() as resources:
            listener = resources.enter_context(_create_listener(settings.host, settings.port))
            log_path = Path(settings.log).expanduser().absolute()
            log = resources.enter_context(ScreeningLog(log_path, busy_timeout_s=_LOG_BUSY_TIMEOUT_S))
            # Opened once and now, since the path may later name another file.
            lane_reader = resources.enter_context(ScreeningLog(log_path, read_only=True))
            history_reader = resources.enter_context(ScreeningLog(log_path, read_only=True))
            self._model_manager.stored_drift_state = load_drift_state(log)
            log_maintainer = LogMaintainer(log, self._model_manager.get_drift_state)
            resources.callback(log_maintainer.close)
            worker = BatchWorker(self._model_manager, log, ServiceMetrics(), mirrored_views, settings.timeout_s)
            resources.callback(worker.close)
            handler = RequestHandler(worker, log_maintainer, settings)
            config = uvicorn.Config(
                create_app(handler, lane_reader, history_reader, settings),
                http="h11",  # httptools drops the body of a request that offers an upgrade to HTTP/2, as Java's do
                timeout_keep_alive=KEEP_ALIVE_TIMEOUT_S,
                headers=SECURITY_HEADERS,
                lifespan="off",
                ws="none",
                log_config=None,  # leaves the caller's logging configuration unchanged
                access_log=False,
                server_header=False,
                timeout_graceful_shutdown=int(settings.timeout_s) + 1,
            )
            config.load()
            self._server = uvicorn.Server(config)
            host, port = listener.getsockname()[:2]
            self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
            # Not `Thread.join`, which marks the thread as stopped when Ctrl-C interrupts it.
            self._stopped = threading.Event()
            threading.Thread(target=self._run_server, args=(listener,), name="service", daemon=True).start()
            self._resources = resources.pop_all()
        logger.info(f"Listening at {self.url}, logging to {log.path}. Compiling the model.")

    def reload(self) -> None:
        """Reloads the model from its file, and returns once it is serving.

        Raises:
          InputError: if the new model cannot be loaded or is incompatible. The current model keeps serving.
        """
        self._model_manager.reload()

    def wait(self) -> None:
        """Blocks until the service has stopped."""
        while not self._stopped.wait(1):  # on Windows, Ctrl-C does not interrupt a wait without a timeout
            pass

    def stop(self) -> None:
        """Stops accepting requests, completes the pending ones, and closes the socket and the log."""
        self._server.should_exit = True
        self.wait()
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _run_server(self, listener: socket.socket) -> None:
        try:
            self._server.run([listener])
        finally:
            self._stopped.set()


def _create_listener(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    # Accepted connections inherit this. Without it, a response body waits 40 ms for the delayed ACK of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
