"""Measures the effect of fine-tuning on a few scans, without TTA.

people:  fine-tunes a model that was trained with data.holdout_subjects on those subjects' scans from the train split,
         and evaluates the last weights on all their other scans. The baseline starts from ImageNet weights.
scanner: fine-tunes a model on train scans, with merged classes or a simulated scanner, and evaluates each candidate of
         train.interpolation on val. A seed draws the train scans, and the few val scans on which the run selects.
"""

import argparse
import copy
import dataclasses
import functools
import itertools
import math
import sys
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from tfds_thz.errors import InputError
from tfds_thz.files.atomic import write_atomic
from tfds_thz.records import ScanRecord, sample_records
from tfds_thz.scans.images import convert_array, encode_png
from tfds_thz.synthetic import build_annotation_xml
from thz_jax.cli.arguments import add_precision_flag, run_command
from thz_jax.cli.runtime import set_up_process
from thz_jax.config import load_config, resolve_settings
from thz_jax.data.dataset import Dataset, open_dataset
from thz_jax.evaluation.predictions import predict_split
from thz_jax.experiments.fine_tuning import evaluate_on_val, select_model
from thz_jax.experiments.start_survey import Survey
from thz_jax.inference.model import ImagePredictions, Model
from thz_jax.inference.model_file import read_model, resolve_model_path, round_trip_weights
from thz_jax.metrics.aggregate import Metrics, compute_metrics
from thz_jax.report.glossary import METRIC_TITLES
from thz_jax.report.page import Table, format_cell
from thz_jax.training.initialization import interpolate_weights, load_initial_weights
from thz_jax.training.run_directory import RunDirectory
from thz_jax.training.settings import Settings
from thz_jax.training.trainer import Trainer

METRICS = ("map", "single_class_ap", "pd_at_2pct_pfa")
CLASS_GROUPS = {
    "firearm": ("GA",),
    "blade": ("KK", "SS", "MD", "CK"),
    "liquid": ("WB",),
    "phone": ("CP",),
    "other": ("KC", "CL", "LW", "UN"),
}
OTHER_SCANNER_SIZE_HW = (640, 288)
OTHER_SCANNER_MAX_VALUE = 2**12 - 1
OTHER_SCANNER_GAMMA = 0.7
OTHER_SCANNER_NOISE_STDDEV = 0.02


class Case(NamedTuple):
    """A dataset of the experiment `scanner`."""

    other_scanner: bool = False
    merged_classes: bool = False


CASES = {"own": Case(), "regrouped": Case(merged_classes=True), "other": Case(other_scanner=True, merged_classes=True)}


class CachingModel(Model):
    """Runs the network once per scan, so that all seeds share the starting model's predictions."""

    @functools.cached_property
    def _predictions_by_checksum(self) -> dict[int, ImagePredictions]:
        return {}

    def predict_with_candidates(self, scans: Iterable[np.ndarray]) -> Iterator[ImagePredictions]:
        cache = self._predictions_by_checksum
        keyed_scans = [(zlib.crc32(pixels.tobytes()), pixels) for pixels in scans]
        if new_scans := {key: pixels for key, pixels in keyed_scans if key not in cache}:
            cache.update(zip(new_scans, super().predict_with_candidates(new_scans.values()), strict=True))
        return (cache[key] for key, _ in keyed_scans)


def simulate_other_scanner(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns a 12-bit scan with a lower resolution, a different aspect ratio, brighter midtones and more noise."""
    resized = Image.fromarray(pixels / np.float32(255)).resize(OTHER_SCANNER_SIZE_HW[::-1], Image.Resampling.BILINEAR)
    noise = rng.normal(0, OTHER_SCANNER_NOISE_STDDEV, OTHER_SCANNER_SIZE_HW)
    values = np.asarray(resized) ** OTHER_SCANNER_GAMMA + noise
    return np.rint(values.clip(0, 1) * OTHER_SCANNER_MAX_VALUE).astype(np.uint16)


def transform_dataset(case: Case, dataset: Dataset) -> tuple[Dataset, dict[str, np.ndarray]]:
    """Returns `dataset`, transformed for `case` and held in memory, and each scan's raw pixels by its id."""
    classes = tuple(CLASS_GROUPS) if case.merged_classes else dataset.classes
    label_by_class = {name: label for label, names in enumerate(CLASS_GROUPS.values()) for name in names}
    merged_labels = np.array([label_by_class[name] for name in dataset.classes])
    rng = np.random.default_rng(0)
    raw_pixels: dict[str, np.ndarray] = {}

    def transform_record(record: ScanRecord) -> ScanRecord:
        pixels = dataset.reader.read_pixels(record)
        raw_pixels[record.id] = pixels = simulate_other_scanner(pixels, rng) if case.other_scanner else pixels
        return dataclasses.replace(
            record,
            size_hw=pixels.shape,
            boxes_xyxy=record.boxes_xyxy * np.tile(np.divide(pixels.shape, record.size_hw)[::-1], 2),
            labels=merged_labels[record.labels] if case.merged_classes else record.labels,
        )

    def read_pixels(record: ScanRecord) -> np.ndarray:
        return convert_array(raw_pixels[record.id], dataset.settings.intensity_rule).pixels

    # The records keep their fingerprints, so a transformed copy of a training scan still counts as seen.
    splits = {split: [transform_record(record) for record in records] for split, records in dataset.splits.items()}
    reader = copy.copy(dataset.reader)
    reader.read_pixels = read_pixels  # type: ignore[method-assign]
    settings = dataset.settings.model_copy(update={"classes": classes})
    return dataclasses.replace(dataset, classes=classes, splits=splits, reader=reader, settings=settings), raw_pixels


def write_case_dataset(directory: Path, case: Case, dataset: Dataset) -> None:
    """Writes `dataset`, transformed for `case`, in Pascal VOC layout, so that it is read as a user's data would be."""
    dataset, raw_pixels = transform_dataset(case, dataset)
    for split, records in dataset.splits.items():
        write_atomic(directory / f"ImageSets/Main/{split}.txt", "\n".join(record.id for record in records))
        for record in records:
            names = [dataset.classes[label] for label in record.labels]
            objects = list(zip(names, record.boxes_xyxy.tolist(), strict=True))
            write_atomic(directory / f"JPEGImages/{record.id}.png", encode_png(raw_pixels[record.id]))
            write_atomic(directory / f"Annotations/{record.id}.xml", build_annotation_xml(objects))


def count_objects(records: Sequence[ScanRecord]) -> int:
    return sum(len(record.labels) for record in records)


def run_trainer(settings: Settings, dataset: Dataset, train: bool = True) -> Trainer:
    """Returns a trainer at its first validation, or at step 0 unless `train` is set."""
    with tempfile.TemporaryDirectory() as directory:
        trainer = Trainer(settings, dataset, RunDirectory(Path(directory)))
        if train:
            trainer.run_until("validate")
    return trainer


def train_and_evaluate(settings: Settings, dataset: Dataset, train: bool) -> list[object]:
    """Returns the numbers of training scans and objects, followed by each of `METRICS` on val."""
    trainer = run_trainer(settings, dataset, train)
    outputs = trainer.eval_loop(trainer.state.inference_variables, trainer.val_scans, "evaluating")
    detections = [scan_detections for _, scan_detections in outputs]
    estimates = compute_metrics(dataset.get_split("val"), detections, dataset.classes).estimates
    train_records = dataset.get_split("train") if train else []
    return [len(train_records), count_objects(train_records), *(estimates[name] for name in METRICS)]


def run_subject_experiment(settings: Settings, dataset: Dataset, scan_counts: Sequence[int]) -> Iterator[list[object]]:
    """Yields the rows of the experiment `people`."""
    card, _ = read_model(resolve_model_path(settings.train.init_from))
    if not card.holdout_subjects:
        raise InputError(
            f"{settings.train.init_from} was trained on all subjects. Train one with data.holdout_subjects."
        )
    held_out_splits = {
        split: [record for record in records if record.name.subject in card.holdout_subjects]
        for split, records in dataset.splits.items()
    }
    train_records = sample_records(held_out_splits["train"], max(scan_counts))
    train_fingerprints = {record.fingerprint for record in train_records}
    val_records = [
        record
        for records in held_out_splits.values()
        for record in records
        if record.fingerprint not in train_fingerprints
    ]
    print(f"Evaluating on {len(val_records)} scans with {count_objects(val_records)} objects.")

    def run_row(row_settings: Settings, scan_count: int) -> list[object]:
        # The trainer needs a train split even if it does not train.
        splits = {"train": train_records[:scan_count] if scan_count else train_records, "val": val_records}
        return train_and_evaluate(row_settings, dataclasses.replace(dataset, splits=splits), train=scan_count > 0)

    for scan_count in (0, *scan_counts):
        yield ["the model", *run_row(settings, scan_count)]
    for scan_count in scan_counts:
        yield ["ImageNet", *run_row(settings.with_overrides(train={"init_from": ""}), scan_count)]


def draw_run_dataset(dataset: Dataset, scan_count: int, seed: int) -> Dataset:
    """Returns a random subset of `dataset` with `scan_count` train scans, and an eighth as many val scans."""
    rng = np.random.default_rng(seed)
    splits = {}
    for split, count in (("train", scan_count), ("val", math.ceil(scan_count / 8))):
        records = dataset.get_split(split)
        splits[split] = [records[index] for index in rng.permutation(len(records))[:count]]
    return dataclasses.replace(dataset, splits=splits)


def run_scanner_experiment(
    settings: Settings, dataset: Dataset, scan_counts: Sequence[int], seeds: Sequence[int], train: bool
) -> Iterator[list[object]]:
    """Yields the rows of the experiment `scanner` for a transformed `dataset`. The tuned rows require `train`."""
    precision = settings.train.precision
    start_card, start_variables = read_model(resolve_model_path(settings.train.init_from))
    start = CachingModel(start_card, start_variables, fast=True, precision=precision, name=settings.train.init_from)
    start_predictions = predict_split(start.name, start, dataset, "val")

    def build_row(title: str, run_dataset: Dataset, metrics: Metrics) -> list[object]:
        records = run_dataset.get_split("train")
        return [title, len(records), count_objects(records), *(metrics.estimates[name] for name in METRICS)]

    untuned = compute_metrics(start_predictions.records, start_predictions.detections, start.classes).estimates
    yield ["untuned", 0, 0, *(math.nan if name == "map" else untuned[name] for name in METRICS)]

    runs = []
    for scan_count, seed in itertools.product(scan_counts, seeds):
        run_dataset = draw_run_dataset(dataset, scan_count, seed)
        survey = Survey.from_model(start, run_dataset)
        runs.append((seed, run_dataset, survey))
        metrics = compute_metrics(
            start_predictions.records, survey.relabel_predictions(start_predictions), dataset.classes
        )
        threshold = "kept" if survey.get_inherited_calibration(settings.eval.max_pfa) else "new"
        title = (
            f"seed {seed}, interpolation 0, {survey.describe_deficiency() or 'no deficiency'}, threshold {threshold}"
        )
        yield build_row(title, run_dataset, metrics)

    for seed, run_dataset, survey in runs if train else ():
        trainer = run_trainer(settings.model_copy(update={"seed": seed}), run_dataset)
        card = start_card.model_copy(
            update={"model": trainer.model_settings, "classes": dataset.classes, "input_hw": trainer.canvas_hw}
        )
        initial_weights = load_initial_weights(trainer.detector, trainer.settings)
        tuned_variables = trainer.state.inference_variables
        selection = select_model(survey, initial_weights, card, tuned_variables, run_dataset, trainer.settings)
        for weight in filter(None, settings.train.interpolation):
            variables = round_trip_weights(card, interpolate_weights(initial_weights, tuned_variables, weight))
            title = f"seed {seed}, interpolation {weight:g} (the run selects {selection.interpolation:g})"
            yield build_row(title, run_dataset, evaluate_on_val(card, variables, dataset, precision))


def run_cases(settings: Settings, dataset: Dataset, args: argparse.Namespace) -> Iterator[list[object]]:
    """Yields the rows of the experiment `scanner` for each of `args.cases`."""
    pool = sample_records(dataset.get_split("train"), 2 * max(args.scans))
    dataset = dataclasses.replace(dataset, splits={"train": pool, "val": dataset.get_split("val")})
    settings = settings.with_overrides(train={"teacher": ""})
    for name in args.cases:
        case_dataset, _ = transform_dataset(CASES[name], dataset)
        for title, *cells in run_scanner_experiment(settings, case_dataset, args.scans, args.seeds, args.steps > 0):
            yield [f"{name}: {title}", *cells]


def add_training_flags(parser: argparse.ArgumentParser, config: str, step_count: int, batch_size: int) -> None:
    parser.add_argument("--source", default="", metavar="VOC_DIR")
    parser.add_argument("--config", default=config)
    parser.add_argument("--steps", type=int, default=step_count, help="for scanner, 0 skips training")
    parser.add_argument("--batch", type=int, default=batch_size)
    add_precision_flag(parser)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    subparsers = parser.add_subparsers(dest="experiment", required=True)
    people_parser = subparsers.add_parser("people")
    people_parser.add_argument("model", metavar="RUN", help="a run of --config with held-out subjects")
    people_parser.add_argument("--scans", type=int, nargs="+", default=[20, 100])
    people_parser.add_argument("--seed", type=int, default=0)
    add_training_flags(people_parser, config="compact", step_count=60, batch_size=32)
    scanner_parser = subparsers.add_parser("scanner")
    scanner_parser.add_argument("--model", default="shipped_fast")
    scanner_parser.add_argument("--scans", type=int, nargs="+", default=[40, 150])
    scanner_parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    scanner_parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    add_training_flags(scanner_parser, config="compact_fast", step_count=250, batch_size=16)
    args = parser.parse_args()

    set_up_process()
    overrides = {
        "data.source": args.source,
        "hem.mode": "off",
        "eval.splits": (),
        "train.max_steps": args.steps,
        "train.epochs": max(1, args.steps),
        "train.validate_every": max(1, args.steps),
        "train.init_from": args.model,
        "train.batch_size": args.batch,
        "train.precision": args.precision,
    }
    settings = resolve_settings(load_config(args.config), overrides)
    dataset = open_dataset(settings.data)
    if args.experiment == "people":
        rows = run_subject_experiment(settings.model_copy(update={"seed": args.seed}), dataset, args.scans)
    else:
        rows = run_cases(settings, dataset, args)
    header = ["run", "training scans", "training objects", *(METRIC_TITLES[name] for name in METRICS)]
    finished_rows = []
    for row in rows:
        print(*map(format_cell, row), sep=" | ", file=sys.stderr)  # a row can take minutes
        finished_rows.append(row)
    print(Table("fine_tuning", header, finished_rows).to_text())


if __name__ == "__main__":
    run_command(main)
