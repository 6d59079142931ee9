"""The scans on which a sweep compares training configs, kept disjoint from the source's test split."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tfds_thz.errors import InputError
from tfds_thz.records import ScanRecord
from thz_jax.data.dataset import Dataset, open_dataset
from thz_jax.evaluation.detections_file import DETECTIONS_FILE
from thz_jax.evaluation.predictions import find_complete_screenings_in_dataset, load_predictions, predict_split
from thz_jax.inference.model import Model
from thz_jax.metrics.aggregate import Metrics, compute_metrics
from thz_jax.metrics.detections import Detections

HELD_OUT = "held_out"
SOURCE_TEST = "source_test"


@dataclass(frozen=True)
class SelectionSet:
    """One or more subsets of a dataset that are evaluated as one set."""

    dataset: Dataset
    subsets: dict[str, list[ScanRecord]]
    """The records of each subset, by its directory name under a run's eval/."""

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Self:
        """Returns the set for model selection: val and the held-out subjects, minus the source's test split."""
        holdout_subjects = dataset.settings.holdout_subjects
        if not holdout_subjects:
            return cls(dataset, {"val": dataset.get_split("val")})
        source_dataset = open_dataset(dataset.settings.model_copy(update={"holdout_subjects": (), "max_scans": 0}))
        source_test_ids = {record.id for record in source_dataset.splits["test"]}
        # With held-out subjects, the dataset's own test split consists of their scans.
        subsets = {
            name: [record for record in dataset.splits[split] if record.id not in source_test_ids]
            for name, split in (("val", "val"), (HELD_OUT, "test"))
        }
        if not subsets[HELD_OUT]:
            raise InputError(
                f"all scans of data.holdout_subjects={','.join(holdout_subjects)} are in the source's test split, "
                "which must not be used for model selection. Hold out subjects that have scans in the train split."
            )
        return cls(dataset, {name: records for name, records in subsets.items() if records})

    @classmethod
    def from_source_test_split(cls, dataset: Dataset) -> Self:
        """Returns the set for the final evaluation. Held-out subjects cannot be it: the model was selected on them."""
        holdout_subjects = dataset.settings.holdout_subjects
        if not holdout_subjects:
            return cls(dataset, {"test": dataset.get_split("test")})
        source_dataset = open_dataset(dataset.settings.model_copy(update={"holdout_subjects": ()}))
        # If holding subjects out empties val, the dataset fills it with test scans, which must then be excluded.
        val_ids = {record.id for record in dataset.splits["val"]}
        records = [record for record in source_dataset.get_split("test") if record.id not in val_ids]
        if not records:
            raise InputError(
                f"with data.holdout_subjects={','.join(holdout_subjects)}, all of the source's test scans are used as "
                "the val split, so none is left to test on. Hold out other subjects, or omit --test."
            )
        return cls(source_dataset, {SOURCE_TEST: records})

    @property
    def records(self) -> list[ScanRecord]:
        return [record for records in self.subsets.values() for record in records]

    def make_subset_dataset(self, name: str) -> Dataset:
        """Returns the dataset with the subset `name` as its test split, because evaluation operates on splits."""
        return dataclasses.replace(self.dataset, splits=self.dataset.splits | {"test": self.subsets[name]})

    def read_detections(self, run_path: Path) -> list[Detections]:
        """Returns the detections that the run in `run_path` stored, one entry for each of `records`."""
        detections: list[Detections] = []
        for name in self.subsets:
            path = run_path / "eval" / name / DETECTIONS_FILE
            detections += load_predictions(path, self.make_subset_dataset(name), "test").detections
        return detections

    def predict_detections(self, model: Model) -> list[Detections]:
        """Runs `model` and returns its detections, one entry for each of `records`."""
        detections: list[Detections] = []
        for name in self.subsets:
            detections += predict_split(model.name, model, self.make_subset_dataset(name), "test").detections
        return detections

    def compute_metrics(self, detections: Sequence[Detections]) -> Metrics:
        """Returns the metrics of `detections`, which has one entry for each of `records`."""
        train_fingerprints = {record.fingerprint for record in self.dataset.splits["train"]}
        screenings = find_complete_screenings_in_dataset(self.records, self.dataset, train_fingerprints)
        return compute_metrics(self.records, detections, self.dataset.classes, screenings)
