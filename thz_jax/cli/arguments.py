"""The entry point and model flags of the commands. Imports no heavy package, so that `--help` is fast."""

import argparse
import atexit
import gc
import signal
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from thz_jax.cli.allocator import restart_with_huge_pages
from thz_jax.devices.shutdown import start_exit_watchdog

if TYPE_CHECKING:
    from thz_jax.inference.model import Model

_GC_ALLOCATION_THRESHOLD = 50_000


def run_command(main: Callable[[], int | None]) -> NoReturn:
    """Runs `main` and exits with its return value. User errors are printed without a traceback.

    SIGTERM, which systemd and Slurm send, raises `KeyboardInterrupt` as Ctrl-C does.
    """
    if _is_standalone_process():
        restart_with_huge_pages()
        start_exit_watchdog()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    reduce_gc_frequency()
    try:
        sys.exit(main())
    except (Exception, KeyboardInterrupt) as error:
        from tfds_thz.errors import exit_with_error

        exit_with_error(error)


def reduce_gc_frequency() -> None:
    """Raises the garbage collector's threshold and skips its pass at exit.

    JAX creates many long-lived objects, which the collector would otherwise traverse repeatedly.
    """
    gc.set_threshold(_GC_ALLOCATION_THRESHOLD)
    atexit.register(gc.freeze)


def _is_standalone_process() -> bool:
    """Returns True if the interpreter was started for this command, and not by a notebook or another host program."""
    module_name = getattr(sys.modules["__main__"].__spec__, "name", "").removesuffix(".__main__")
    return sys.orig_argv[1:] in (sys.argv, ["-m", module_name, *sys.argv[1:]])


def create_parser(name: str, description: str | None, example: str) -> argparse.ArgumentParser:
    """Returns the parser of the command `name`. Its help ends with an invocation that has the arguments `example`."""
    return argparse.ArgumentParser(
        f"python -m thz_jax.{name}",
        description=description,
        epilog=f"example:\n  python -m thz_jax.{name} {example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )


def parse_fraction(text: str) -> float:
    """Parses a number in [0, 1], as an argparse `type`."""
    value = float(text)
    if not 0 <= value <= 1:
        raise argparse.ArgumentTypeError(f"{text} is not a fraction from 0 to 1, such as 0.02")
    return value


def parse_size_hw(text: str) -> tuple[int, int]:
    """Parses HEIGHTxWIDTH in pixels, as an argparse `type`."""
    height, _, width = text.lower().partition("x")
    if not (height.isdecimal() and width.isdecimal() and int(height) and int(width)):
        raise argparse.ArgumentTypeError(f"{text} is not HEIGHTxWIDTH, such as 880x335")
    return int(height), int(width)


def _load_plugin_argument(file_or_module: str) -> str:
    from thz_jax.structures.plugins import load_plugin

    try:
        load_plugin(file_or_module)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return file_or_module


def add_plugin_flag(parser: argparse.ArgumentParser, load: bool = True) -> None:
    """Adds `--plugin`. If `load` is True, each plug-in is imported while the arguments are parsed."""
    parser.add_argument(
        "--plugin",
        type=_load_plugin_argument if load else str,
        action="append",
        default=[],
        metavar="FILE_OR_MODULE",
        help="Python code that defines a custom detector or backbone; may be repeated",
    )


def add_model_flag(parser: argparse._ActionsContainer) -> None:
    """Adds `--model`."""
    parser.add_argument(
        "--model",
        metavar="RUN",
        help="a run directory, a model file, shipped or shipped_fast (default: shipped, or shipped_fast with --fast)",
    )


def add_precision_flag(parser: argparse.ArgumentParser) -> None:
    """Adds `--precision`."""
    parser.add_argument(
        "--precision",
        choices=("auto", "float32", "bfloat16"),
        default="auto",
        help="the compute dtype (default: auto, which is bfloat16 on hardware where that is faster)",
    )


def add_scan_size_flag(parser: argparse.ArgumentParser) -> None:
    """Adds `--scan-size`, which is parsed into `args.scan_size_hw`."""
    parser.add_argument(
        "--scan-size",
        dest="scan_size_hw",
        type=parse_size_hw,
        metavar="HxW",
        help="the height and width at which your software writes scans, if not those of the training scans. A scan "
        "of any other size, apart from a blank margin, can raise an alarm but is not clear",
    )


def add_mode_flags(
    parser: argparse.ArgumentParser, *, threshold: bool = False, precision: bool = True, scan_size: bool = True
) -> None:
    """Adds the flags that `load_model_from_args` reads, except `--model`.

    Args:
      parser: the command's parser.
      threshold: include `--threshold`.
      precision: include `--precision`.
      scan_size: include `--scan-size`.
    """
    parser.add_argument(
        "--fast",
        action="store_true",
        help="disable test-time augmentation; without --model, also use the small shipped model",
    )
    operating_point = parser.add_mutually_exclusive_group()
    operating_point.add_argument(
        "--max-pfa",
        type=parse_fraction,
        metavar="F",
        help="the maximum false alarm rate on empty val scans, which sets the threshold (default: the model's)",
    )
    parser.set_defaults(threshold=None, precision="auto")
    if threshold:
        operating_point.add_argument(
            "--threshold",
            type=parse_fraction,
            metavar="T",
            help="the minimum score of an alarm (default: the threshold calibrated on val)",
        )
    if precision:
        add_precision_flag(parser)
    if scan_size:
        add_scan_size_flag(parser)
    # Plug-ins load with the model, so that one that fails does not leave the results of a previous call in place.
    add_plugin_flag(parser, load=False)


def load_model_from_args(args: argparse.Namespace) -> "Model":
    """Imports the plug-ins and loads the model that `--model` and the flags of `add_mode_flags` specify."""
    from thz_jax.inference.model import load
    from thz_jax.structures.plugins import load_plugin

    for plugin in args.plugin:
        load_plugin(plugin)
    return load(
        args.model,
        fast=args.fast,
        max_pfa=args.max_pfa,
        threshold=args.threshold,
        precision=args.precision,
        scan_size_hw=getattr(args, "scan_size_hw", None),
    )
