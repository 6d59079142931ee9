"""Measures a config on unseen subjects, by cross-validation. Run it again to resume.

The subjects are partitioned into folds. For each fold, a model is trained without its subjects and evaluated on them.
If the dataset does not identify its subjects, the folds consist of screenings, which is optimistically biased.
The results are in DIR/report.html. Override any config field with --config.FIELD=VALUE.
"""

import sys

from thz_jax.cli import arguments
from thz_jax.cli.flags import add_multi_run_flags, parse_args_with_overrides
from thz_jax.devices.shutdown import claim_stop_signals


@claim_stop_signals()
def main(argv: list[str] | None = None) -> None:
    example = "--config=compact_short --config.data.source=my_scans --folds=5 --workdir=runs/folds"
    parser = arguments.create_parser("crossval", __doc__, example)
    add_multi_run_flags(parser, "fold")
    parser.add_argument(
        "--folds",
        type=int,
        default=5,
        metavar="N",
        help="the number of folds, at most one per subject or screening (default: 5)",
    )
    parser.add_argument(
        "--only-fold",
        type=int,
        metavar="K",
        help="train only this fold, from 1 to N, to run folds in parallel; omit it afterwards to pool them",
    )
    args, overrides = parse_args_with_overrides(parser, argv)
    if args.only_fold is not None and not 1 <= args.only_fold <= args.folds:
        parser.error(f"--only-fold must be from 1 to {args.folds}, got {args.only_fold}")

    from thz_jax.cli.runtime import set_up_process

    set_up_process()

    from thz_jax.api.crossval import cross_validate

    try:
        cross_validate(
            args.config,
            args.workdir,
            folds=args.folds,
            seeds=args.seeds or (),
            overrides=overrides,
            only_fold=args.only_fold,
            gallery=args.gallery,
        )
    except KeyboardInterrupt:
        print("Interrupted. Run the same command to resume the cross-validation.", file=sys.stderr)
        raise
    if args.only_fold:
        print(f"Fold {args.only_fold} is finished. When all are, run the command without --only-fold to pool them.")


if __name__ == "__main__":
    arguments.run_command(main)
