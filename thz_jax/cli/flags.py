"""Flags that several commands share: for the dataset, for config overrides, and for output."""

import argparse
import re
import sys
from pathlib import Path
from typing import Any

from tfds_thz.options import add_source_flags, parse_name_list
from thz_jax.cli.arguments import add_plugin_flag

_DATA_FIELDS = (
    "source",
    "classes",
    "single_class",
    "holdout_subjects",
    "unannotated_is_clean",
    "resized_labels",
    "people",
)


class _AppendSource(argparse.Action):
    """Joins the values of a repeated flag with commas."""

    def __call__(
        self, parser: argparse.ArgumentParser, args: argparse.Namespace, value: Any, option_string: str | None = None
    ) -> None:
        setattr(args, self.dest, ",".join(filter(None, (getattr(args, self.dest), value))))


def add_data_flags(
    parser: argparse.ArgumentParser,
    split: bool = True,
    source_help: str = "a dataset directory or zip file (default: the public dataset)",
) -> None:
    """Adds the flags that select a labelled dataset.

    Args:
      parser: the command's parser.
      split: include `--split`.
      source_help: the help text of `--source`.
    """
    group = parser.add_argument_group("data (classes and held-out subjects default to the model's)")
    group.add_argument(
        "--source",
        action=_AppendSource,
        default="",
        metavar="DIR[,DIR...]",
        help=f"{source_help}; may be repeated, and several are merged",
    )
    if split:
        group.add_argument(
            "--split",
            choices=("train", "val", "test", "all"),
            help="default: test, or all if the source defines no splits and the model was not trained on it",
        )
    group.add_argument(
        "--single-class",
        action="store_true",
        default=None,
        help="treat all objects as one class, so that the classes of the detectors and the source need not match",
    )
    group.add_argument(
        "--holdout-subjects", type=parse_name_list, metavar="F1,M1", help="subjects whose scans form the test split"
    )
    add_source_flags(group)


def add_id_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that specify how a detections file numbers images and categories."""
    group = parser.add_argument_group("ids in another tool's detections (default: inferred from the annotations)")
    group.add_argument(
        "--image-ids", choices=("names", "coco"), help="the scans' file names, or the ids in the source's COCO file"
    )
    group.add_argument(
        "--category-ids",
        choices=("classes", "classes-from-0", "labels", "labels-from-0", "coco"),
        help="indices into the evaluated classes or into the annotations' class list, starting at 1 or 0; "
        "or the ids in the source's COCO file",
    )


def get_data_overrides(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the `DataSettings` fields that were set on the command line."""
    return {field: getattr(args, field) for field in _DATA_FIELDS if getattr(args, field) is not None}


def parse_config_overrides(parser: argparse.ArgumentParser, unknown_args: list[str]) -> dict[str, str]:
    """Parses the `--config.FIELD=VALUE` and `--config.FIELD VALUE` arguments that `parse_known_args` returned."""
    overrides = {}
    remaining_args = iter(unknown_args)
    for arg in remaining_args:
        if not arg.startswith("--config."):
            parser.error(f"unknown argument {arg}; set a config field with --config.FIELD=VALUE")
        field, separator, value = arg.removeprefix("--config.").partition("=")
        if not separator:
            next_arg = next(remaining_args, None)
            if next_arg is None or next_arg.startswith("--"):
                parser.error(f"{arg} requires a value")
            value = next_arg
        overrides[field] = value
    return overrides


def parse_args_with_overrides(
    parser: argparse.ArgumentParser, argv: list[str] | None
) -> tuple[argparse.Namespace, dict[str, str]]:
    """Returns the parsed flags and the config overrides by dotted field name."""
    all_args = sys.argv[1:] if argv is None else argv
    # Remove the overrides first: argparse treats one that contains a space as a positional value, which a multi-value
    # flag such as --seeds would consume.
    override_args = [arg for arg in all_args if re.match(r"--config\.[^=]+=", arg)]
    args, unknown_args = parser.parse_known_args([arg for arg in all_args if arg not in override_args])
    return args, parse_config_overrides(parser, [*override_args, *unknown_args])


def _parse_seed(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**31):
        raise argparse.ArgumentTypeError(f"a seed must be an integer in [0, 2**31), got {text}")
    return int(text)


def add_multi_run_flags(parser: argparse.ArgumentParser, unit_name: str) -> None:
    """Adds the flags of a command that trains one run per seed and `unit_name` ("fold" or "variant")."""
    parser.add_argument("--config", required=True, help="a config file, or a bundled config such as compact")
    parser.add_argument(
        "--workdir", type=Path, required=True, metavar="DIR", help="the directory for the runs and the results"
    )
    parser.add_argument(
        "--seeds",
        type=_parse_seed,
        nargs="+",
        metavar="S",
        help=f"train every {unit_name} once per seed (default: the config's seed)",
    )
    add_gallery_flag(parser)
    add_plugin_flag(parser)


def add_out_flag(parser: argparse.ArgumentParser) -> None:
    """Adds `--out`."""
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="the output directory. Results of a previous call are replaced; other files are kept",
    )


def add_gallery_flag(parser: argparse.ArgumentParser) -> None:
    """Adds `--gallery`."""
    parser.add_argument("--gallery", action="store_true", help="also write gallery.html, which shows bodies and faces")
