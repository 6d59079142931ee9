"""Writes a copy of a model with a new alarm threshold, without training.

--empty is a directory of scans of people who carry no object. They need no annotations. The threshold is chosen so that
at most the fraction --max-pfa of them raise an alarm. The missed threats are counted from the model's stored val
scores, or measured on --source. Scans that show scanner drift are rejected, and so is a threshold that a few outlying
scans raise, such as those of a carrier.
"""

from pathlib import Path

from thz_jax.cli import arguments
from thz_jax.cli.flags import add_data_flags, get_data_overrides


def main(argv: list[str] | None = None) -> None:
    parser = arguments.create_parser(
        "calibrate", __doc__, "--model=runs/compact --empty=empty_scans --out=lane.safetensors"
    )
    arguments.add_model_flag(parser)
    parser.add_argument("--empty", type=Path, metavar="DIR", help="scans of people who carry no object")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="a new file, ending in .safetensors")
    parser.add_argument(
        "--max-pfa",
        type=arguments.parse_fraction,
        metavar="F",
        help="maximum fraction of the empty scans that may raise an alarm (default: the model's limit)",
    )
    parser.add_argument("--force", action="store_true", help="write the file despite scanner drift or outlying scans")
    parser.add_argument("--fast", action="store_true", help="without --model, use shipped_fast")
    arguments.add_precision_flag(parser)
    arguments.add_scan_size_flag(parser)
    arguments.add_plugin_flag(parser, load=False)
    add_data_flags(parser, split=False, source_help="annotated scans on which the missed threats are measured")
    parser.set_defaults(threshold=None)
    args = parser.parse_args(argv)
    if not (args.empty or args.source):
        parser.error("--empty, --source, or both are required")

    from thz_jax.cli.runtime import set_up_process

    set_up_process()
    model = arguments.load_model_from_args(args)
    model.calibrate(args.out, empty=args.empty, force=args.force, **get_data_overrides(args))


if __name__ == "__main__":
    arguments.run_command(main)
