"""Combines models with the same classes into an ensemble: one model file that applies weighted box fusion.

The val split of --source sets the ensemble's threshold. Its inference time is the sum of its members' times.
"""

import argparse
import sys
from pathlib import Path

from thz_jax.cli import arguments
from thz_jax.cli.flags import add_data_flags, get_data_overrides


def _parse_weights(text: str) -> list[float]:
    try:
        return [float(weight) for weight in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected comma-separated numbers, such as 2,1,1, got {text!r}") from None


def main(argv: list[str] | None = None) -> None:
    parser = arguments.create_parser("combine", __doc__, "runs/a runs/b --source=my_scans --out=ensemble.safetensors")
    parser.add_argument(
        "models", nargs="+", metavar="MODEL", help="a run directory, a model file, shipped or shipped_fast"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="a new file, ending in .safetensors")
    fusion = parser.add_argument_group("box fusion")
    fusion.add_argument("--weights", type=_parse_weights, metavar="2,1,1", help="weight of each model (default: equal)")
    fusion.add_argument(
        "--vote-iou",
        type=arguments.parse_fraction,
        default=0.5,
        metavar="F",
        help="IoU above which boxes are fused into one (default: 0.5)",
    )
    fusion.add_argument(
        "--vote-power",
        type=float,
        default=1.0,
        metavar="P",
        help="exponent of the power mean of the scores; above 1, one confident member has more influence (default: 1)",
    )
    fusion.add_argument(
        "--one-pass", action="store_true", help="disable test-time augmentation in every member, as --fast does"
    )
    parser.add_argument(
        "--kernels",
        choices=("float32", "float16", "int8"),
        help="dtype of the kernels in the file (default: the most precise one among the members)",
    )
    arguments.add_precision_flag(parser)
    arguments.add_scan_size_flag(parser)
    arguments.add_plugin_flag(parser)
    add_data_flags(parser, split=False)
    args = parser.parse_intermixed_args(argv)

    from thz_jax.api.ensemble import combine_models
    from thz_jax.cli.runtime import set_up_process

    set_up_process()
    model = combine_models(
        args.models,
        args.out,
        weights=args.weights,
        vote_iou=args.vote_iou,
        vote_power=args.vote_power,
        one_pass=args.one_pass,
        kernels=args.kernels,
        precision=args.precision,
        scan_size_hw=args.scan_size_hw,
        **get_data_overrides(args),
    )
    for message in model.warning_messages:
        print(message, file=sys.stderr)
    print(f"Wrote {args.out}. {model.alarm_rule}")


if __name__ == "__main__":
    arguments.run_command(main)
