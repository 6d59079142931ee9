"""Exports a model as one graph from scan to boxes and verdict, with its classes and operating point as metadata."""

import sys
from pathlib import Path

from thz_jax.cli import arguments


def main(argv: list[str] | None = None) -> None:
    parser = arguments.create_parser("export", __doc__, "--out=thz.onnx")
    arguments.add_model_flag(parser)
    parser.add_argument("--format", choices=("onnx", "stablehlo"), help="default: the suffix of --out")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="the output file")
    parser.add_argument(
        "--size",
        dest="scan_size_hw",
        type=arguments.parse_size_hw,
        metavar="HxW",
        help="the height and width at which your software writes scans (default: the model's input size)",
    )
    parser.add_argument(
        "--dtype",
        choices=("uint8", "uint16", "float32"),
        default="uint8",
        help="dtype of the input scans; use uint16 for 12-bit scans (default: uint8)",
    )
    parser.add_argument(
        "--batch-size",
        type=int,
        metavar="N",
        help="take N scans per call, with a leading axis on every array (default: one scan, without that axis)",
    )
    arguments.add_mode_flags(parser, threshold=True, precision=False, scan_size=False)
    args = parser.parse_args(argv)

    from thz_jax.cli.runtime import set_up_output

    set_up_output()
    model = arguments.load_model_from_args(args)
    for message in model.warning_messages:
        print(message, file=sys.stderr)
    height, width = args.scan_size_hw or model.card.input_hw
    output_path = model.export(
        args.out, format=args.format, size_hw=(height, width), dtype=args.dtype, batch_size=args.batch_size
    )
    scans = f"batches of {args.batch_size} {args.dtype} scans" if args.batch_size else f"{args.dtype} scans"
    print(f"Wrote {output_path}, for {scans} of height {height} and width {width}. {model.alarm_rule}")


if __name__ == "__main__":
    arguments.run_command(main)
