"""`start_service`, the function behind `thz serve`."""

import functools
import os
from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

from tfds_thz.errors import InputError
from tfds_thz.files.remote import AnyPath
from thz_jax.devices.precision import Precision
from thz_jax.inference.model import load
from thz_jax.screening.service.settings import ServiceSettings

if TYPE_CHECKING:
    from thz_jax.screening.service.server import Service

_SERVE_EXTRA_MODULES = ("fastapi", "prometheus_client", "python_multipart", "uvicorn")


def start_service(
    model: AnyPath | None = None,
    *,
    fast: bool = False,
    max_pfa: float | None = None,
    threshold: float | None = None,
    precision: Precision = "auto",
    scan_size_hw: tuple[int, int] | None = None,
    host: str = ServiceSettings.host,
    port: int = ServiceSettings.port,
    token: str | None = None,
    log: str | os.PathLike[str] = ServiceSettings.log,
    views: str | Sequence[str] | int | None = None,
    mirrored: str | Sequence[str] = (),
    max_mb: float = ServiceSettings.max_mb,
    max_waiting: int = ServiceSettings.max_waiting,
    timeout_s: float = ServiceSettings.timeout_s,
    upload_timeout_s: float = ServiceSettings.upload_timeout_s,
    clear_s: float = ServiceSettings.clear_s,
) -> "Service":
    """Starts the HTTP screening service in a background thread, and returns once the model is compiled.

    Example:
      >>> import httpx, pathlib, thz_jax
      >>> files = {view: pathlib.Path(f"{view}.png").read_bytes() for view in ("front", "back")}
      >>> with thz_jax.start_service(fast=True, port=0, log="lane.sqlite") as service:
      ...     verdict = httpx.post(f"{service.url}/screenings", files=files).json()["verdict"]

    Args:
      model: a run directory, a model file, "shipped" or "shipped_fast". Defaults to "shipped", or to "shipped_fast"
        if `fast` is set. It is read again by each `reload()`.
      fast: run without test-time augmentation.
      max_pfa: the maximum false alarm rate on empty val scans, in [0, 1]. Defaults to the limit stored with the model.
      threshold: the minimum score of an alarm, in [0, 1]. Mutually exclusive with `max_pfa`.
      precision: "float32", "bfloat16", or "auto" for bfloat16 where the hardware supports it.
      scan_size_hw: the (height, width) at which the scanner writes scans, if not that of the training scans.
      host: the address to listen on. A non-loopback address requires `token`.
      port: the port to listen on. 0 selects a free port; read it from `url`.
      token: the bearer token that requests must send: at least 16 printable ASCII characters without spaces.
      log: the SQLite log of all verdicts. An existing file is appended to.
      views: the views required for each person, as names (`"front,back"` or a sequence) or as a count. Defaults to the
        model's. They are the file fields of `POST /screenings`.
      mirrored: the views that the scanner writes flipped horizontally.
      max_mb: the maximum size of a request, in MB. A larger one gets status 413.
      max_waiting: the maximum number of pending requests. Further ones get status 503.
      timeout_s: the timeout of a request, after which it gets status 504.
      upload_timeout_s: the time within which the scans of a request must arrive, after which it gets status 408.
      clear_s: how many seconds the operator's screen shows a clear verdict.

    Returns:
      The running service, with `url`, `reload()`, `wait()` and `stop()`. As a context manager it stops on exit.

    Raises:
      InputError: if an argument is invalid, the port is in use, the model cannot be loaded, or the `serve` extra is not
        installed.
    """
    settings = ServiceSettings(
        host=host,
        port=port,
        token=token,
        log=log,
        views=views,
        mirrored=mirrored,
        max_mb=max_mb,
        max_waiting=max_waiting,
        timeout_s=timeout_s,
        upload_timeout_s=upload_timeout_s,
        clear_s=clear_s,
    )
    if not all(find_spec(module_name) for module_name in _SERVE_EXTRA_MODULES):
        raise InputError('the service requires the serve extra: in a clone of thz-jax, run pip install ".[serve]"')
    from thz_jax.screening.service.server import Service

    load_model = functools.partial(
        load, model, fast=fast, max_pfa=max_pfa, threshold=threshold, precision=precision, scan_size_hw=scan_size_hw
    )
    service = Service(load_model, settings)
    try:
        service.reload()
    except BaseException:
        service.stop()
        raise
    return service
