"""Runs the screening service: an HTTP API that returns and logs a verdict per person, and the operator's screen.

Open the printed URL in a browser, and post each person's scans:
  curl --fail -F front=@front.png -F back=@back.png http://127.0.0.1:8000/screenings

A non-loopback --host requires a secret in the environment variable THZ_TOKEN. SIGHUP reloads the model.
"""

import argparse
import contextlib
import os
import signal
import sys
import threading
from concurrent.futures import Future
from typing import TYPE_CHECKING

from thz_jax.cli import arguments
from thz_jax.devices.shutdown import PENDING_WRITES
from thz_jax.screening.service.settings import TOKEN_VARIABLE, ServiceSettings

if TYPE_CHECKING:
    from thz_jax.screening.service.server import Service

_SETTINGS_FLAGS = {  # field of `ServiceSettings`: (type, metavar, help)
    "host": (str, "ADDRESS", "the address to listen on (default: %(default)s, reachable from this machine only)"),
    "port": (int, "N", "the port to listen on; 0 selects a free one (default: %(default)s)"),
    "log": (str, "FILE", "the SQLite log of all verdicts; an existing file is appended to (default: %(default)s)"),
    "views": (str, "front,back", "the views required for each person, as names or a count (default: the model's)"),
    "mirrored": (str, "VIEWS", "the views that the scanner writes flipped horizontally"),
    "max_mb": (float, "MB", "the maximum size of a request (default: %(default)s)"),
    "max_waiting": (int, "N", "the maximum number of pending requests (default: %(default)s)"),
    "timeout_s": (float, "S", "the timeout of a request, in seconds (default: %(default)s)"),
    "upload_timeout_s": (float, "S", "the timeout of an upload, in seconds (default: %(default)s)"),
    "clear_s": (float, "S", "how many seconds the screen shows a clear verdict (default: %(default)s)"),
}


def _create_parser() -> argparse.ArgumentParser:
    parser = arguments.create_parser("serve", __doc__, "--model=runs/mine --log=lane1.sqlite")
    arguments.add_model_flag(parser)
    arguments.add_mode_flags(parser, threshold=True)
    for field_name, (value_type, metavar, help_text) in _SETTINGS_FLAGS.items():
        parser.add_argument(
            f"--{field_name.replace('_', '-')}",
            type=value_type,
            default=getattr(ServiceSettings, field_name),
            metavar=metavar,
            help=help_text,
        )
    return parser


def _install_reload_handler() -> Future["Service"]:
    """Reloads the model in a background thread on SIGHUP, where the platform has that signal.

    Returns:
      A future for the caller to set to the running service. A signal during startup takes effect then.
    """
    service_future: Future[Service] = Future()

    def reload_model() -> None:
        with contextlib.suppress(ValueError):  # the service has logged the error and keeps the current model
            service_future.result().reload()

    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, lambda *_: threading.Thread(target=reload_model, daemon=True).start())
    return service_future


def main(argv: list[str] | None = None) -> None:
    args = _create_parser().parse_args(argv)
    service_future = _install_reload_handler()  # before the slow imports, since SIGHUP by default ends the process

    from thz_jax.api.serving import start_service
    from thz_jax.cli.runtime import set_up_process
    from thz_jax.structures.plugins import load_plugin

    set_up_process()
    for plugin in args.plugin:
        load_plugin(plugin)
    service = start_service(
        args.model,
        fast=args.fast,
        max_pfa=args.max_pfa,
        threshold=args.threshold,
        precision=args.precision,
        scan_size_hw=args.scan_size_hw,
        token=os.environ.get(TOKEN_VARIABLE),
        **{field_name: getattr(args, field_name) for field_name in _SETTINGS_FLAGS},
    )
    service_future.set_result(service)
    PENDING_WRITES.add(service)  # so that shutdown waits for the responses to accepted requests
    try:
        with contextlib.suppress(KeyboardInterrupt), service:
            print(f"Ready. The operator's screen is at {service.url}. Stop with Ctrl-C.", file=sys.stderr)
            service.wait()
    finally:
        PENDING_WRITES.discard(service)


if __name__ == "__main__":
    arguments.run_command(main)
