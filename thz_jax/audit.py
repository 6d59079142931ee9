"""Ranks likely annotation errors by comparing the annotations with a detector's boxes.

It finds missing, spurious, misplaced and misclassified boxes, and scans that occur in two splits. If the metadata lists
what people carried, it also finds carriers without a box, and classes that were not carried. It modifies no annotation.
The results are DIR/audit.html and DIR/audit.csv.
"""

from pathlib import Path

from thz_jax.cli import arguments
from thz_jax.cli.flags import add_data_flags, add_gallery_flag, add_id_flags, add_out_flag, get_data_overrides


def main(argv: list[str] | None = None) -> None:
    """Runs `thz audit` with the arguments `argv`, by default those of the process."""
    example = "--source=my_scans --detections=runs/folds/detections.json --out=audit"
    parser = arguments.create_parser("audit", __doc__, example)
    detector_group = parser.add_mutually_exclusive_group()
    arguments.add_model_flag(detector_group)
    detector_group.add_argument(
        "--detections", type=Path, metavar="FILE", help="boxes as a COCO result list, such as the one crossval writes"
    )
    add_out_flag(parser)
    add_gallery_flag(parser)
    parser.add_argument(
        "--fast", action="store_true", help="no test-time augmentation; without --model, use shipped_fast"
    )
    arguments.add_precision_flag(parser)
    arguments.add_scan_size_flag(parser)
    arguments.add_plugin_flag(parser)
    parser.add_argument("--split", choices=("train", "val", "test"), help="audit only this split (default: all)")
    add_data_flags(parser, split=False)
    add_id_flags(parser)
    args = parser.parse_args(argv)

    # Imported after parsing, so that --help and usage errors are fast.
    from thz_jax.api.audit import audit_labels
    from thz_jax.cli import runtime

    if args.detections:
        runtime.set_up_output()
    else:
        runtime.set_up_process()
    report = audit_labels(
        split=args.split,
        model=args.model,
        detections=args.detections,
        out=args.out,
        gallery=args.gallery,
        fast=args.fast,
        precision=args.precision,
        scan_size_hw=args.scan_size_hw,
        image_ids=args.image_ids,
        category_ids=args.category_ids,
        **get_data_overrides(args),
    )
    print(report.summary)


if __name__ == "__main__":
    arguments.run_command(main)
