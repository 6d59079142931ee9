"""Runs `thz train` with the papers' full-size networks on the public scans, with fewer scans and steps.

  overfit    `hem` on eight scans with objects must reach a training mAP of 90.
  protocol   `hem` runs stage one, ranks the scans, is killed in the mining round, resumes, and writes its report.
  baselines  `hem_keras`, `yolov3`, `yolov4` and `frcnn_ohem` take three steps each with a finite loss.

Arguments of the form --config.FIELD=VALUE are passed to every run.
"""

import argparse
import json
import math
import shutil
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

from tfds_thz.files.csv_io import read_csv

MIN_TRAINING_MAP = 0.9
BASELINE_CONFIGS = ("hem_keras", "yolov3", "yolov4", "frcnn_ohem")


def copy_subset(source: Path, target: Path, scan_counts: dict[str, int]) -> Path:
    """Writes a Pascal VOC directory with `scan_counts[split]` evenly spaced scans with objects from each split."""
    for directory in ("JPEGImages", "Annotations", "ImageSets/Main"):
        (target / directory).mkdir(parents=True, exist_ok=True)
    for split, scan_count in scan_counts.items():
        stems = (source / "ImageSets/Main" / f"{split}.txt").read_text().split()
        stems = [stem for stem in stems if has_objects(source / "Annotations" / f"{stem}.xml")]
        stems = stems[:: len(stems) // scan_count][:scan_count]
        for stem in stems:
            shutil.copy(source / "JPEGImages" / f"{stem}.jpg", target / "JPEGImages")
            shutil.copy(source / "Annotations" / f"{stem}.xml", target / "Annotations")
        (target / "ImageSets/Main" / f"{split}.txt").write_text("\n".join(stems) + "\n")
    return target


def has_objects(annotation_file: Path) -> bool:
    return any(name.text != "HUMAN" for name in ElementTree.parse(annotation_file).iterfind("object/name"))


def build_command(config: str, workdir: Path, fields: dict[str, object], overrides: list[str]) -> list[str]:
    flags = [f"--config.{name}={value}" for name, value in fields.items()]
    return [sys.executable, "-m", "thz_jax.train", f"--config={config}", f"--workdir={workdir}", *flags, *overrides]


def read_history(workdir: Path) -> list[dict[str, str]]:
    """Returns the rows of a run's history.csv, and exits if a loss is not finite."""
    rows = read_csv(workdir / "history.csv")
    if not rows or not all(math.isfinite(float(row["loss"])) for row in rows):
        sys.exit(f"{workdir}: history.csv is empty or has a non-finite loss")
    return rows


def check_overfit(source: Path, output_directory: Path, epoch_count: int, overrides: list[str]) -> None:
    workdir = output_directory / "overfit"
    fields: dict[str, object] = {
        "data.source": copy_subset(source, output_directory / "scans_8", {"train": 8, "val": 8}),
        "train.epochs": epoch_count,
        "train.validate_every": epoch_count,
        "train.patience": 0,
        "hem.mode": "off",
        "eval.splits": "train",
    }
    subprocess.run(build_command("hem", workdir, fields, overrides), check=True, stdout=sys.stderr)
    training_map = json.loads((workdir / "eval/train/metrics.json").read_text())["voc"]["map"]
    print(f"overfit: training mAP {100 * training_map:.1f} after {read_history(workdir)[-1]['step']} steps")
    if training_map < MIN_TRAINING_MAP:
        sys.exit(f"the training mAP must be at least {MIN_TRAINING_MAP}, got {training_map}")


def check_protocol(source: Path, output_directory: Path, scan_count: int, overrides: list[str]) -> None:
    workdir = output_directory / "protocol"
    scan_counts = {"train": scan_count, "val": max(2, scan_count // 4)}
    fields: dict[str, object] = {
        "data.source": copy_subset(source, output_directory / f"scans_{scan_count}_protocol", scan_counts),
        "train.epochs": 1,
        "hem.loops": 1,
        "hem.rounds": 1,
        "eval.splits": "val",
    }
    command = build_command("hem", workdir, fields, overrides)
    report_file = workdir / "eval/val/report.html"
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        while not (workdir / "hem/round_01.csv").exists() and process.poll() is None:
            time.sleep(0.02)
        process.kill()
    if process.returncode >= 0 or report_file.exists():
        sys.exit(f"the run in {workdir} ended before it was killed, with exit code {process.returncode}")
    killed_step = read_history(workdir)[-1]["step"]
    subprocess.run(command, check=True, stdout=sys.stderr)
    last_row = read_history(workdir)[-1]
    if last_row["round"] != "1" or not report_file.exists():
        sys.exit(f"the resumed run in {workdir} has no mining round or no report")
    print(f"protocol: killed after step {killed_step}, resumed to step {last_row['step']}, and wrote its report")


def check_baselines(source: Path, output_directory: Path, configs: list[str], overrides: list[str]) -> None:
    fields: dict[str, object] = {
        "data.source": copy_subset(source, output_directory / "scans_baselines", {"train": 8, "val": 1}),
        "train.max_steps": 3,
        "train.validate_every": 3,
        "hem.mode": "off",
        "eval.splits": "",
    }
    for config in configs:
        workdir = output_directory / config
        subprocess.run(build_command(config, workdir, fields, overrides), check=True, stdout=sys.stderr)
        last_row = read_history(workdir)[-1]
        print(f"{config}: loss {float(last_row['loss']):.3f} at step {last_row['step']}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("check", choices=("overfit", "protocol", "baselines"))
    parser.add_argument("--source", type=Path, required=True, metavar="VOC_DIR")
    parser.add_argument("--out", type=Path, default=Path("runs/full_size"), help="a new directory for the runs")
    parser.add_argument("--epochs", type=int, default=1000, help="of overfit (default: 1000)")
    parser.add_argument("--scans", type=int, default=64, help="training scans of protocol (default: 64)")
    parser.add_argument("--baselines", nargs="+", default=BASELINE_CONFIGS, metavar="CONFIG", help="default: all four")
    args, overrides = parser.parse_known_args()
    if args.check == "overfit":
        check_overfit(args.source, args.out, args.epochs, overrides)
    elif args.check == "protocol":
        check_protocol(args.source, args.out, args.scans, overrides)
    else:
        check_baselines(args.source, args.out, args.baselines, overrides)


if __name__ == "__main__":
    main()
