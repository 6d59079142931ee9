"""Detects hidden objects in scans. Prints the verdicts, and writes verdicts.csv and detections.json.

A verdict is ALARM, clear, UNREADABLE, or UNSUITABLE for an image that fails the model's input validation or, with
--people or --watch, repeats another scan. A person with a missing view is INCOMPLETE. The last three set the exit code
to 1. Alarms are drawn on a generic body outline, so that the output contains no image of the person.
With over 50 scans, clear ones are only counted if stdout is a terminal or --labels is given.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from thz_jax.cli import arguments

if TYPE_CHECKING:
    from thz_jax.inference.model import Model


def _create_parser() -> argparse.ArgumentParser:
    parser = arguments.create_parser("predict", __doc__, "--out=results scans/")
    parser.add_argument("inputs", nargs="+", type=Path, metavar="IMAGE_OR_DIR")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the output directory")
    arguments.add_model_flag(parser)
    arguments.add_mode_flags(parser, threshold=True)
    parser.add_argument(
        "--people",
        choices=("one", "folders", "names"),
        help="also report a verdict per person. one: all inputs show one person; folders: one person per directory; "
        "names: the paths of a person's views differ only in the view name, such as front and back",
    )
    parser.add_argument(
        "--views",
        type=_parse_views_flag,
        metavar="NAMES_OR_COUNT",
        help="the views required for each person, such as front,back or 2 (default: the model's); "
        "with --watch, list them in the order of acquisition; implies --people=names unless --people is given",
    )
    parser.add_argument("--draw-on-scan", action="store_true", help="also draw the alarms on the scans themselves")
    parser.add_argument(
        "--labels",
        choices=("voc", "coco", "yolo"),
        help="write the alarms as pre-annotations in this format, in place of drawing them on the outline",
    )
    parser.add_argument(
        "--select",
        type=int,
        metavar="N",
        help="with --labels, write only the N scans that are most useful to annotate, with their images, "
        "as a dataset for CVAT or Label Studio",
    )
    parser.add_argument(
        "--watch", action="store_true", help="process each new file in the input directories, until interrupted"
    )
    parser.add_argument(
        "--views-within",
        type=_parse_seconds_flag,
        metavar="SECONDS",
        help="with --watch and reused file names, the maximum interval between one person's views (default: 15)",
    )
    return parser


def _parse_views_flag(text: str) -> tuple[str, ...] | int:
    from thz_jax.screening.people import parse_views

    try:
        return parse_views(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _parse_seconds_flag(text: str) -> float:
    seconds = float(text)
    if not seconds > 0:  # also rejects NaN
        raise argparse.ArgumentTypeError(f"expected a positive number of seconds, such as 15, got {text}")
    return seconds


def _load_model(args: argparse.Namespace) -> "Model":
    """Sets up the process for JAX, and loads the plug-ins and the model that the flags name."""
    from thz_jax.cli.runtime import get_trace_cache_directory, set_up_process

    set_up_process()
    model = arguments.load_model_from_args(args)
    if not args.plugin and (cache_directory := get_trace_cache_directory()):
        model.enable_trace_cache(cache_directory)
    return model


def main(argv: list[str] | None = None) -> int:
    args = _create_parser().parse_intermixed_args(argv)

    from thz_jax.api.prediction import predict_files

    inconclusive_count = predict_files(
        args.inputs,
        args.out,
        args.model,
        people=args.people,
        views=args.views,
        draw_on_scan=args.draw_on_scan,
        annotation_format=args.labels,
        select_count=args.select,
        watch=args.watch,
        views_within_s=args.views_within,
        load_model=partial(_load_model, args),
    )
    return 1 if inconclusive_count else 0


if __name__ == "__main__":
    arguments.run_command(main)
