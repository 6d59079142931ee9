"""Validates a source of annotated scans, converts it to another annotation format, or generates a synthetic one."""

import argparse
from pathlib import Path

from tfds_thz import synthetic
from tfds_thz.annotations.coco_export import build_coco_ground_truth
from tfds_thz.annotations.formats import FORMATS
from tfds_thz.convert import generate_converted_files
from tfds_thz.dataset.merged_source import open_source
from tfds_thz.errors import InputError, escape_unencodable_output, exit_with_error
from tfds_thz.files.atomic import format_json, write_atomic
from tfds_thz.files.output import open_output_directory, prepare_output_file
from tfds_thz.files.sources import list_source_paths
from tfds_thz.logs import always_log_to_terminal
from tfds_thz.options import ReadOptions, add_source_flags
from tfds_thz.source import Catalog
from tfds_thz.summary import format_summary


def _parse_path(text: str) -> Path:
    """Returns a path with `~` expanded, which a shell does not do in `--out=~/x`."""
    return Path(text).expanduser()


def _build_catalog(args: argparse.Namespace) -> Catalog:
    options = ReadOptions(
        classes=args.classes, unannotated_is_clean=args.unannotated_is_clean, resized_labels=args.resized_labels
    )
    return open_source(args.sources, args.people).build_catalog(options)


def _run_inspect(args: argparse.Namespace) -> None:
    write_ground_truth = None
    if args.coco:  # rejects an unusable path before the source is read
        write_ground_truth = prepare_output_file(args.coco, "coco", inputs=[*args.sources, args.people])
    catalog = _build_catalog(args)
    print(format_summary(catalog))
    if write_ground_truth is None:
        return
    annotation_paths = (_parse_path(source) / path for source in args.sources for path in catalog.annotation_paths)
    if args.coco.resolve() in map(Path.resolve, annotation_paths):
        raise InputError(f"--coco={args.coco} is an annotation file of the source. Choose another path.")
    image_fields = {
        image_id: {"file_name": str(file.path), "split": catalog.split_by_id.get(image_id)}
        for image_id, file in catalog.image_files.items()
    }
    ground_truth = build_coco_ground_truth(catalog.records, catalog.classes, image_fields)
    write_ground_truth(format_json(ground_truth, indent=None))


def _run_convert(args: argparse.Namespace) -> None:
    output_path = args.out.resolve()
    for source in args.sources:
        source_path = _parse_path(source).resolve()
        if output_path.is_relative_to(source_path) or source_path.is_relative_to(output_path):
            raise InputError(
                f"--out={args.out} and the source {source} must not contain each other. "
                "Choose a directory outside the source."
            )
    target_format = FORMATS[args.format]
    with open_output_directory(args.out, "convert", inputs=[*args.sources, args.people]) as output_directory:
        catalog = _build_catalog(args)
        for relative_path, content in generate_converted_files(catalog, target_format):
            output_directory.write(relative_path, content)
    print(format_summary(catalog))
    difficult_count = sum(record.difficult.sum() for record in catalog.records)
    if args.format == "yolo" and difficult_count:
        print(f"Note: YOLO has no `difficult` flag, so it was dropped from {difficult_count} objects.")
    print(f"Wrote {len(catalog.records)} scans as {target_format.NAME} to {args.out}")


def _run_synthesize(args: argparse.Namespace) -> None:
    if args.output_directory.exists() and any(args.output_directory.iterdir()):
        raise InputError(f"the output directory {args.output_directory} is not empty. Choose a new or empty one.")
    if args.sessions < 1:
        raise InputError(f"--sessions must be at least 1, got {args.sessions}")
    if args.seed < 0:
        raise InputError(f"--seed must be at least 0, got {args.seed}")
    for relative_path, content in synthetic.generate_voc_files(args.sessions, args.seed).items():
        write_atomic(args.output_directory / relative_path, content)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m tfds_thz", description=__doc__, epilog="example: python -m tfds_thz inspect THZ_dataset_det_VOC"
    )
    commands = parser.add_subparsers(required=True, dest="command")

    inspect = commands.add_parser("inspect", help="report all errors, the counts, and duplicates across splits")
    inspect.add_argument("--coco", type=_parse_path, metavar="FILE", help="also write the ground truth in COCO format")
    inspect.set_defaults(run_command=_run_inspect)

    convert = commands.add_parser("convert", help="write the scans, annotations and splits in another format")
    convert.add_argument("--format", required=True, choices=FORMATS, help="the annotation format to write")
    convert.add_argument("--out", type=_parse_path, required=True, metavar="DIR", help="the output directory")
    convert.set_defaults(run_command=_run_convert)

    for command in (inspect, convert):
        command.add_argument(
            "sources",
            nargs="+",
            metavar="source",
            help="a directory or zip of scans with Pascal VOC, COCO or YOLO annotations; several are merged in order",
        )
        add_source_flags(command)

    synthesize = commands.add_parser("synthesize", help="write synthetic scans as a Pascal VOC directory")
    synthesize.add_argument("output_directory", type=_parse_path, metavar="DIR", help="a new or empty directory")
    synthesize.add_argument(
        "--sessions", type=int, default=200, help="number of screenings, each with a front and a back view"
    )
    synthesize.add_argument("--seed", type=int, default=0, help="the random seed")
    synthesize.set_defaults(run_command=_run_synthesize)
    return parser


def main(argv: list[str] | None = None) -> None:
    """Runs the subcommand that `argv` (default: `sys.argv[1:]`) selects."""
    args = _build_parser().parse_args(argv)
    if "sources" in args:
        args.sources = [path for source in args.sources for path in list_source_paths(source)]
    args.run_command(args)


if __name__ == "__main__":
    escape_unencodable_output()
    always_log_to_terminal()
    try:
        main()
    except BaseException as error:
        exit_with_error(error)
