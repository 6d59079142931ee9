"""Evaluates a model, or any detector's detections.json, on annotated scans.

The report is DIR/report.html. It shows no scan and names no person, so it can be shared. DIR/metrics.json has the same
metrics for programs. docs/evaluation.md defines them.
"""

from pathlib import Path

from thz_jax.cli import arguments
from thz_jax.cli.flags import add_data_flags, add_gallery_flag, add_id_flags, add_out_flag, get_data_overrides


def main(argv: list[str] | None = None) -> None:
    """Runs `thz evaluate` with the arguments `argv`, by default those of the process."""
    parser = arguments.create_parser("evaluate", __doc__, "--source=THZ_dataset_det_VOC --out=results")
    detector_group = parser.add_mutually_exclusive_group()
    arguments.add_model_flag(detector_group)
    detector_group.add_argument(
        "--detections", type=Path, metavar="FILE", help="any detector's boxes, as a COCO result list"
    )
    parser.add_argument(
        "--val-detections",
        type=Path,
        metavar="FILE",
        help="the same detector's boxes on val, on which the alarm threshold is chosen",
    )
    add_out_flag(parser)
    add_gallery_flag(parser)
    arguments.add_mode_flags(parser, threshold=True)
    parser.add_argument(
        "--max-far",
        type=arguments.parse_fraction,
        default=0.15,
        metavar="F",
        help="maximum fraction of scans with a false positive, for the paper's threshold grid (default: 0.15)",
    )
    add_data_flags(parser)
    add_id_flags(parser)
    args = parser.parse_args(argv)
    if args.val_detections and not args.detections:
        parser.error("--val-detections requires --detections; a model stores its own threshold")

    # Imported after parsing, so that --help and usage errors are fast.
    from thz_jax.api.evaluation import DetectionsInput, ModelInput, run_evaluation
    from thz_jax.cli import runtime
    from thz_jax.evaluation.id_mapping import IdSchemes

    detector: DetectionsInput | ModelInput
    if args.detections:
        runtime.set_up_output()
        detector = DetectionsInput(
            path=args.detections.expanduser(),
            val_path=args.val_detections and args.val_detections.expanduser(),
            id_schemes=IdSchemes(args.image_ids, args.category_ids),
            max_pfa=args.max_pfa,
            threshold=args.threshold,
        )
    else:
        runtime.set_up_process()
        detector = ModelInput(load=lambda: arguments.load_model_from_args(args), path=args.model)
    output = run_evaluation(
        detector, get_data_overrides(args), args.split, output_path=args.out, gallery=args.gallery, max_far=args.max_far
    )
    print(output.summary)


if __name__ == "__main__":
    arguments.run_command(main)
