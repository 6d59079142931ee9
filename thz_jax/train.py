"""Trains a detector, optionally with hard example mining, and evaluates it. Run the command again to resume.

Override any config field with --config.FIELD=VALUE, for example --config.hem.ratio=0.2.
"""

import argparse
import sys
from pathlib import Path

from thz_jax.cli import arguments
from thz_jax.cli.flags import add_gallery_flag, parse_config_overrides
from thz_jax.devices.shutdown import claim_stop_signals


def _create_parser() -> argparse.ArgumentParser:
    parser = arguments.create_parser("train", __doc__, "--config=compact --config.data.source=THZ_dataset_det_VOC")
    parser.add_argument(
        "--config", required=True, help="a config file, a run's config.json, or a bundled config such as hem"
    )
    parser.add_argument(
        "--workdir",
        type=Path,
        metavar="RUN",
        help="the run directory, local or gs://… (default: runs/<config name>, or the run that contains config.json)",
    )
    arguments.add_plugin_flag(parser)
    add_gallery_flag(parser)
    group = parser.add_argument_group("distributed training (start the same command in every process)")
    group.add_argument(
        "--distributed", action="store_true", help="detect the cluster automatically on a TPU pod, Slurm or Open MPI"
    )
    group.add_argument("--coordinator", metavar="HOST:PORT", help="on other clusters: a free port on process 0's host")
    group.add_argument("--processes", type=int, metavar="N", help="the number of processes")
    group.add_argument("--process-id", type=int, metavar="I", help="this process's index, from 0")
    return parser


@claim_stop_signals()
def main(argv: list[str] | None = None) -> None:
    parser = _create_parser()
    args, unknown_args = parser.parse_known_args(argv)
    overrides = parse_config_overrides(parser, unknown_args)

    if args.distributed or any(value is not None for value in (args.coordinator, args.processes, args.process_id)):
        from thz_jax.devices import distributed

        distributed.initialize_distributed(args.coordinator, args.processes, args.process_id)

    from thz_jax.api.training import get_default_workdir, train_model
    from thz_jax.cli.runtime import set_up_process

    set_up_process()
    try:
        train_model(args.config, args.workdir or get_default_workdir(args.config), overrides, gallery=args.gallery)
    except KeyboardInterrupt:
        print("Interrupted. Run the same command to resume.", file=sys.stderr)
        raise


if __name__ == "__main__":
    arguments.run_command(main)
