"""Measures one round of the labelling loop against the same number of random scans.

A model is fine-tuned on a first batch of random train scans, and `predict --select` picks a second batch from a pool of
other train scans. The public annotations stand in for the annotator's corrections. The starting model is then
fine-tuned on both batches, and evaluated on val without TTA. The baseline draws the second batch at random.

The first run has the default `train.interpolation`, and usually keeps the starting model's weights. So would the
others, whatever their batch, and they are therefore made to return the tuned weights.

The shipped models were trained on the pool, so all scans come from the simulated scanner of fine_tuning.py, with its
five classes. The starting model has still seen the people and the objects.
"""

import argparse
import dataclasses
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from fine_tuning import CASES, CLASS_GROUPS, METRICS, write_case_dataset
from label_order import needs_correction

import thz_jax
from tfds_thz.files.atomic import write_atomic
from tfds_thz.files.csv_io import read_csv
from tfds_thz.records import ScanRecord, sample_records
from thz_jax.api.prediction import predict_files
from thz_jax.cli.arguments import add_precision_flag, run_command
from thz_jax.cli.runtime import set_up_process
from thz_jax.data.dataset import Dataset, open_dataset
from thz_jax.data.settings import DataSettings
from thz_jax.evaluation.predictions import predict_split
from thz_jax.inference.model import Model
from thz_jax.metrics.aggregate import compute_metrics
from thz_jax.report.glossary import METRIC_TITLES
from thz_jax.report.page import Table
from thz_jax.screening.options import TO_LABEL_FILE

FIRST_BATCH_VAL_FRACTION = 0.2


def write_simulated_dataset(directory: Path, source: str, train_scan_count: int) -> Dataset:
    """Writes a sample of the train split and all of val as scans of the simulated scanner, and opens them."""
    dataset = open_dataset(DataSettings(source=source))
    splits = {"train": sample_records(dataset.get_split("train"), train_scan_count), "val": dataset.get_split("val")}
    write_case_dataset(directory, CASES["other"], dataclasses.replace(dataset, splits=splits))
    return open_dataset(DataSettings(source=str(directory), classes=tuple(CLASS_GROUPS)))


def copy_batch(source: Path, directory: Path, splits: Mapping[str, Sequence[ScanRecord]]) -> Path:
    """Copies the scans in `splits` with their annotations from the Pascal VOC directory `source` to `directory`."""
    for subdirectory, suffix in (("JPEGImages", ".png"), ("Annotations", ".xml")):
        (directory / subdirectory).mkdir(parents=True)
        for records in splits.values():
            for record in records:
                shutil.copy(source / subdirectory / f"{record.id}{suffix}", directory / subdirectory)
    for split, records in splits.items():
        write_atomic(directory / f"ImageSets/Main/{split}.txt", "\n".join(record.id for record in records))
    return directory


def fine_tune(args: argparse.Namespace, sources: Sequence[Path], *, return_tuned_weights: bool) -> Model:
    """Fine-tunes `args.model` on `sources`, in a run directory next to the last of them. Returns it without TTA."""
    workdir = sources[-1].with_name(f"{sources[-1].name}_run")
    overrides = {
        "data.source": ",".join(map(str, sources)),
        "data.classes": tuple(CLASS_GROUPS),
        "train.init_from": args.model,
        "train.precision": args.precision,
        "eval.splits": (),
        **({"train.interpolation": "1"} if return_tuned_weights else {}),
        **dict(override.split("=", 1) for override in args.set),
    }
    thz_jax.fit(args.config, workdir, overrides)
    return thz_jax.load(workdir, fast=True, precision=args.precision)


def evaluate_on_val(model: Model, dataset: Dataset) -> list[object]:
    """Returns each of `METRICS`."""
    predictions = predict_split(model.name, model, dataset, "val")
    estimates = compute_metrics(predictions.records, predictions.detections, dataset.classes).estimates
    return [estimates[name] for name in METRICS]


def generate_rows(args: argparse.Namespace, directory: Path) -> Iterator[list[object]]:
    """Yields the row of the first batch alone, that of the selected batch, and one for each random batch."""
    source = directory / "all"
    dataset = write_simulated_dataset(source, args.source, args.select + args.pool)
    records = sample_records(dataset.get_split("train"), args.select + args.pool)
    pool = records[args.select :]
    val_count = round(FIRST_BATCH_VAL_FRACTION * args.select)
    first_splits = {"train": records[val_count : args.select], "val": records[:val_count]}
    first_batch = copy_batch(source, directory / "first", first_splits)
    first_model = fine_tune(args, [first_batch], return_tuned_weights=False)
    yield ["none", 0, 0, 0, *evaluate_on_val(first_model, dataset)]

    pool_images = copy_batch(source, directory / "pool", {"train": pool}) / "JPEGImages"
    selection = directory / "selection"
    predict_files(
        [pool_images], selection, annotation_format="voc", select_count=args.select, load_model=lambda: first_model
    )
    selected_ids = {Path(row["file"]).stem for row in read_csv(selection / TO_LABEL_FILE)}
    batches = {"selected": [record for record in pool if record.id in selected_ids]}
    for seed in range(args.random_batches):
        indices = np.random.default_rng(seed).choice(len(pool), args.select, replace=False)
        batches[f"random_{seed}"] = [pool[index] for index in indices]

    for name, batch in batches.items():
        results = first_model.judge(map(dataset.reader.read_pixels, batch))
        correction_count = sum(
            needs_correction(result.alarms, record) for result, record in zip(results, batch, strict=True)
        )
        object_count = sum(len(record.labels) for record in batch)
        second_batch = copy_batch(source, directory / name, {"train": batch})
        model = fine_tune(args, [first_batch, second_batch], return_tuned_weights=True)
        yield [name, len(batch), correction_count, object_count, *evaluate_on_val(model, dataset)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--source", default="", metavar="VOC_DIR")
    parser.add_argument("--model", default="shipped_fast", metavar="RUN", help="the starting model")
    parser.add_argument("--config", default="compact_fast")
    parser.add_argument("--pool", type=int, default=400, help="the number of scans to select from")
    parser.add_argument("--select", type=int, default=40, help="the number of scans in each batch")
    parser.add_argument("--random-batches", type=int, default=3)
    parser.add_argument("--set", nargs="*", default=[], metavar="FIELD=VALUE", help="config overrides for every run")
    add_precision_flag(parser)
    args = parser.parse_args()

    set_up_process()
    header = ["second batch", "scans", "to correct", "objects", *(METRIC_TITLES[name] for name in METRICS)]
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        for row in generate_rows(args, Path(directory)):
            rows.append(row)
            print(Table("labelling_round", header, rows).to_text(), end="\n\n", flush=True)  # each row takes minutes


if __name__ == "__main__":
    run_command(main)
