"""Compares detectors on the same scans, each at its own threshold, and reports which differences are significant.

An ENTRY is a run directory, a model file, a detections.json, shipped or shipped_fast. Use NAME=PATH to name it, and
NAME=PATH,PATH to average several seeds. The first entry is the baseline. The report is DIR/comparison.html.
"""

import argparse
import sys
from pathlib import Path

from thz_jax.cli import arguments
from thz_jax.cli.flags import add_data_flags, add_id_flags, add_out_flag, get_data_overrides


def _parse_entries(parser: argparse.ArgumentParser, entry_args: list[str]) -> dict[str, list[str]]:
    """Returns the paths of each ENTRY argument by its name. An existing path is never split at "="."""
    from thz_jax.api.comparison import get_entry_name

    entries = {}
    for entry_arg in entry_args:
        if "=" in entry_arg and not Path(entry_arg).exists():
            name, _, path_list = entry_arg.partition("=")
            paths = path_list.split(",")
        else:
            name = get_entry_name(entry_arg, entry_args)
            paths = [entry_arg]
        if name in entries:
            parser.error(f"two entries are named {name}; give each its own name, as NAME=PATH")
        entries[name] = paths
    return entries


def main(argv: list[str] | None = None) -> int:
    """Runs `thz compare` with the arguments `argv`, by default those of the process, and returns the exit status."""
    example = "runs/retinanet runs/hem other=detections.json --out=comparison"
    parser = arguments.create_parser("compare", __doc__, example)
    parser.add_argument("entries", nargs="+", metavar="ENTRY", help="a detector to evaluate, as described above")
    add_out_flag(parser)
    parser.add_argument(
        "--must-not-lose",
        action="store_true",
        help="exit with status 1 if an entry is significantly worse than the first, for a release pipeline",
    )
    parser.add_argument("--fast", action="store_true", help="run each model without test-time augmentation")
    arguments.add_precision_flag(parser)
    arguments.add_scan_size_flag(parser)
    arguments.add_plugin_flag(parser)
    add_data_flags(parser)
    add_id_flags(parser)
    args = parser.parse_intermixed_args(argv)
    if args.must_not_lose and len(args.entries) < 2:
        parser.error("--must-not-lose requires at least two entries: the deployed model, and then its replacement")

    # Imported after parsing, so that --help and usage errors are fast.
    from thz_jax.api.comparison import compare_models
    from thz_jax.cli import runtime

    entries = _parse_entries(parser, args.entries)
    runtime.set_up_process()
    result = compare_models(
        entries,
        split=args.split,
        out=args.out,
        must_not_lose=args.must_not_lose,
        fast=args.fast,
        precision=args.precision,
        scan_size_hw=args.scan_size_hw,
        image_ids=args.image_ids,
        category_ids=args.category_ids,
        **get_data_overrides(args),
    )
    print(result.summary)
    if args.must_not_lose and result.regressions:
        print(f"Significantly worse than {result.baseline}: {', '.join(result.regressions)}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    arguments.run_command(main)
