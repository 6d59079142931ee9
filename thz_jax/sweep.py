"""Trains variants of a config with several seeds, and tests which differ significantly. Run it again to resume.

The base config is the first variant, and each --vary adds one. They are evaluated on the val split and on the subjects
in --config.data.holdout_subjects. The results are in DIR/report.html, and as CSV, Markdown and LaTeX in DIR/tables.
"""

import argparse
import re
import sys

from thz_jax.cli import arguments
from thz_jax.cli.flags import add_multi_run_flags, parse_args_with_overrides
from thz_jax.devices.shutdown import claim_stop_signals


def _parse_assignments(parser: argparse.ArgumentParser, flag: str, values: list[str]) -> dict[str, str]:
    """Parses the FIELD=VALUE arguments of one `flag`. A quoted argument may contain several, separated by spaces."""
    fields = {}
    for assignment in (part for value in values for part in re.split(r"\s+(?=[\w.]+=)", value.strip())):
        field, separator, value = assignment.partition("=")
        if not (field and separator):
            example = "hem.ratio=0.2" if flag == "--vary" else "vote_iou=0.5"
            parser.error(f"{flag} takes FIELD=VALUE, such as {example}, got {assignment!r}")
        if field in fields:
            parser.error(f"one {flag} sets {field} twice; pass a separate {flag} for each value")
        fields[field] = value
    return fields


def _parse_committee(parser: argparse.ArgumentParser, values: list[str]) -> dict[str, object]:
    """Parses the arguments of one --committee into an element of `run_sweep`'s `committees`."""
    members, *assignments = " ".join(values).split(maxsplit=1)
    if not re.fullmatch(r"[0-9]+(,[0-9]+)+", members):
        parser.error(f"--committee must start with its variant numbers, such as 1,2,3, got {members!r}")
    committee: dict[str, object] = {
        field: value.split(",") if field == "weights" else value
        for field, value in _parse_assignments(parser, "--committee", assignments).items()
    }
    committee["members"] = [int(number) for number in members.split(",")]
    return committee


def _create_parser() -> argparse.ArgumentParser:
    example = "--config=hem --vary hem.mode=exchange --vary hem.mode=control --seeds 0 1 2 --workdir=runs/mining"
    parser = arguments.create_parser("sweep", __doc__, example)
    add_multi_run_flags(parser, "variant")
    parser.add_argument(
        "--vary",
        action="append",
        nargs="+",
        default=[],
        metavar="FIELD=VALUE",
        help="add a variant with these config changes; config=C replaces its base config, and name=NAME names it",
    )
    parser.add_argument(
        "--committee",
        action="append",
        nargs="+",
        default=[],
        metavar=("K,K", "FIELD=VALUE"),
        help="add a row for an ensemble of these variants; weights=2,1, vote_iou=F, vote_power=P, one_pass=true and "
        "name=NAME may follow",
    )
    parser.add_argument("--name", default="", help="the first variant's name in the tables (default: the config's)")
    parser.add_argument(
        "--test", action="store_true", help="also evaluate on the test split, after model selection is final"
    )
    parser.add_argument("--fast", action="store_true", help="evaluate every row without test-time augmentation")
    parser.add_argument(
        "--only-variant",
        type=int,
        nargs="+",
        default=[],
        metavar="K",
        help="train only these variants, numbered from 1, to parallelize a sweep; omit it afterwards to compare them",
    )
    return parser


@claim_stop_signals()
def main(argv: list[str] | None = None) -> None:
    parser = _create_parser()
    args, overrides = parse_args_with_overrides(parser, argv)
    vary = [_parse_assignments(parser, "--vary", values) for values in args.vary]
    committees = [_parse_committee(parser, values) for values in args.committee]

    from thz_jax.cli.runtime import set_up_process

    set_up_process()

    from thz_jax.api.sweep import run_sweep

    try:
        run_sweep(
            args.config,
            args.workdir,
            vary,
            committees=committees,
            seeds=args.seeds or (),
            overrides=overrides,
            name=args.name,
            test=args.test,
            fast=args.fast,
            only=args.only_variant,
            gallery=args.gallery,
        )
    except KeyboardInterrupt:
        print("Interrupted. Run the same command to resume the sweep.", file=sys.stderr)
        raise
    if args.only_variant:
        print("These variants are finished. When all are, run the command without --only-variant to compare them.")


if __name__ == "__main__":
    arguments.run_command(main)
