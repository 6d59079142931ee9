"""The splits of a prepared TFDS dataset: annotations in memory, and pixels decoded on demand."""

import dataclasses
import functools
import threading
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tfds_thz.classes import CLASSES, normalize_name
from tfds_thz.dataset.builder import Thz
from tfds_thz.dataset.examples import examples_to_records, open_encoded_splits
from tfds_thz.dataset.merged_source import MergedSource
from tfds_thz.errors import InputError
from tfds_thz.files.sources import compute_digest
from tfds_thz.logs import get_logger, suppress_library_logs
from tfds_thz.migrations.intensity_rules import get_rule_for_prepared_pixels
from tfds_thz.migrations.split_rules import get_split_rule_features
from tfds_thz.records import ScanRecord, sample_records
from tfds_thz.scans.images import decode_scan
from tfds_thz.scans.intensity import IntensityRule
from tfds_thz.source import AnnotatedSource
from tfds_thz.splits.assignment import ALL_SPLITS, SPLITS, format_roboflow_leakage_note, generate_split
from thz_jax.data.folds import assign_screenings_to_folds, generate_split_by_screening
from thz_jax.data.settings import DataSettings

logger = get_logger(__name__)

_MIN_INPUT_SIDE_PX = 32
_MAX_INPUT_SIDE_PX = 1333

type Splits = dict[str, list[ScanRecord]]


class HoldoutSubjectsNotFoundError(InputError):
    """The dataset contains none of the subjects in `holdout_subjects`."""


class ScanReader:
    """Thread-safe random access to the pixels of a prepared dataset.

    Attributes:
      records: the records by split, as they were prepared: before holdout, subsampling and the merging of classes.
      source_in_colour: returns whether the source has colour images.
    """

    def __init__(self, builder: Thz, intensity_rule: IntensityRule) -> None:
        metadata = builder.get_metadata()
        self._encoded_splits = open_encoded_splits(builder)
        self._lock = threading.Lock()
        self._decode_rule = get_rule_for_prepared_pixels(metadata["intensity_rule"], intensity_rule)
        self.source_in_colour = builder.has_colour_scans
        self.records = examples_to_records(self._encoded_splits, metadata)
        self._split_and_index_by_id = {
            record.id: (split, index) for split, records in self.records.items() for index, record in enumerate(records)
        }

    def read_pixels(self, record: ScanRecord) -> np.ndarray:
        """Returns the scan of `record` as a [H, W] uint8 array."""
        split, index = self._split_and_index_by_id[record.id]
        with self._lock:  # decoding, which takes most of the time, runs outside the lock
            encoded_image = self._encoded_splits[split][index]["image"]
        return decode_scan(encoded_image, record.id, self._decode_rule)


@dataclass(frozen=True)
class Dataset:
    """A dataset with its final splits. Create it with `open_dataset`."""

    classes: tuple[str, ...]
    """The class names that the records' labels index."""
    splits: Splits
    split_kind: str
    """How the splits were defined: a key of `tfds_thz.splits.assignment.SPLIT_NOTES`."""
    all_ids: frozenset[str]
    """The ids of all scans in the source, including those that are in no split."""
    reader: ScanReader
    settings: DataSettings
    """The requested settings, with `classes` taken from the source if they were left at the default."""
    source: AnnotatedSource | MergedSource | None = None
    """The source files, or None if only the prepared dataset is available."""

    def with_intensity_rule(self, rule: IntensityRule) -> "Dataset":
        """Returns a dataset with the same splits, whose pixels are normalized by the intensity rule `rule`."""
        if rule == self.settings.intensity_rule:
            return self
        dataset = open_dataset(self.settings.model_copy(update={"intensity_rule": rule}))
        fingerprint_by_id = {record.id: record.fingerprint for record in _merge_splits(dataset.reader.records)}
        splits = {
            split: [dataclasses.replace(record, fingerprint=fingerprint_by_id[record.id]) for record in records]
            for split, records in self.splits.items()
        }
        return dataclasses.replace(dataset, splits=splits)

    def get_split(self, name: str) -> list[ScanRecord]:
        """Returns the records of "train", "val", "test" or "all". Raises `InputError` if the split is empty."""
        if name == ALL_SPLITS:
            return _merge_splits(self.splits)
        if name not in SPLITS:
            raise InputError(f"split must be {', '.join(SPLITS)} or {ALL_SPLITS}, got {name!r}")
        if not self.splits.get(name):
            available_splits = ", ".join(split for split, records in self.splits.items() if records)
            raise InputError(
                f"the dataset has no {name} scans, only {available_splits}. Add a split list {name}.txt or a directory "
                f"{name}. If the source defines no splits they are generated, which requires at least three subjects."
            )
        return self.splits[name]

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of the splits, pixels and annotations that training uses. It is independent of the source's path."""
        includes_carriers = get_split_rule_features(self.settings.split_rule).fingerprints_carriers
        entries = []
        for split, records in self.splits.items():
            for record in records:
                entry = (
                    f"{split} {record.id} {record.fingerprint} {record.boxes_xyxy.tolist()} "
                    f"{record.labels.tolist()} {record.difficult.tolist()}"
                )
                # `is_empty` follows from the ids and boxes, unless a people table or the directories specify it.
                if includes_carriers and record.explicit_name:
                    entry += f" {record.is_empty}"
                entries.append(entry)
        return compute_digest(*entries)


def open_dataset(settings: DataSettings) -> Dataset:
    """Opens the dataset that `settings` describes. TFDS prepares the source first, unless its content is cached.

    Raises:
      InputError: the source is missing or invalid, or does not contain a subject in `settings.holdout_subjects`.
    """
    with suppress_library_logs():
        builder = Thz(
            source=settings.source or None,
            classes=None if settings.classes == CLASSES else settings.classes,
            people=settings.people or None,
            unannotated_is_clean=settings.unannotated_is_clean,
            resized_labels=settings.resized_labels,
            intensity_rule=settings.intensity_rule,
            split_rule=settings.split_rule,
        )
        builder.download_and_prepare()
        reader = ScanReader(builder, settings.intensity_rule)
    metadata = builder.get_metadata()
    for note in metadata["notes"]:
        logger.warning("Note: %s", note)
    settings = settings.model_copy(update={"classes": builder.classes})

    splits = {split: reader.records.get(split, []) for split in SPLITS}
    split_kind = metadata["split_kind"]
    all_ids = frozenset(record.id for record in _merge_splits(splits)) | set(metadata["unlisted"])
    if not splits["val"] and not splits["test"]:  # annotation tools export an unsplit dataset as "train"
        split_by_id = generate_split(splits["train"])
        splits = {split: [record for record in splits["train"] if split_by_id[record.id] == split] for split in SPLITS}
        split_kind = "generated"
    if settings.holdout_subjects:
        splits = hold_out_subjects(splits, settings.holdout_subjects)
        split_kind = "held-out"
    if settings.holdout_fold:
        fold_number, fold_count = settings.holdout_fold
        folds = assign_screenings_to_folds(_merge_splits(splits), fold_count)
        splits = _hold_out_scans(splits, folds[fold_number - 1], by_person=False)
        split_kind = "fold"
    if leakage_note := format_roboflow_leakage_note({record.id: split for split in SPLITS for record in splits[split]}):
        logger.warning("Note: %s", leakage_note)
    if 0 < settings.max_scans < max(map(len, splits.values())):
        splits = {split: _sort_by_id(sample_records(records, settings.max_scans)) for split, records in splits.items()}
        split_kind = "subset"
    if settings.single_class:
        splits = {
            split: [dataclasses.replace(record, labels=np.zeros_like(record.labels)) for record in records]
            for split, records in splits.items()
        }
    return Dataset(
        classes=settings.detected_classes,
        splits=splits,
        split_kind=split_kind,
        all_ids=all_ids,
        reader=reader,
        settings=settings,
        source=builder.source,
    )


def hold_out_subjects(splits: Splits, subjects: Sequence[str]) -> Splits:
    """Returns new splits in which the test split consists of all scans of `subjects`. See `_hold_out_scans`.

    Raises:
      HoldoutSubjectsNotFoundError: none of `subjects` has a scan.
      InputError: some of `subjects` have no scan.
    """
    all_records = _merge_splits(splits)
    known_subjects = sorted({record.name.subject for record in all_records} - {""})
    known_names = set(map(normalize_name, known_subjects))
    unknown_subjects = sorted(subject for subject in subjects if normalize_name(subject) not in known_names)
    if unknown_subjects:
        if known_subjects:
            hint = f"the dataset has {', '.join(known_subjects)}"
        else:
            hint = "list the person of each scan in a people.csv"
        error_type = HoldoutSubjectsNotFoundError if len(unknown_subjects) == len(subjects) else InputError
        raise error_type(f"holdout_subjects: no scans of subject {', '.join(unknown_subjects)}; {hint}")

    holdout_names = set(map(normalize_name, subjects))
    holdout_ids = {record.id for record in all_records if normalize_name(record.name.subject) in holdout_names}
    return _hold_out_scans(splits, holdout_ids, by_person=True)


def _hold_out_scans(splits: Splits, holdout_ids: Collection[str], by_person: bool) -> Splits:
    """Returns new splits in which the test split consists of the scans with `holdout_ids`.

    The other test scans are dropped, unless val becomes empty, in which case they replace it. If there are none either,
    val is split off from train, by subject if `by_person` is set and otherwise by screening.
    """
    remaining = {split: [record for record in splits[split] if record.id not in holdout_ids] for split in SPLITS}
    if not by_person and not remaining["train"]:  # the generated split of a single subject may be any one split
        remaining = {"train": _merge_splits(remaining), "val": [], "test": []}
    train = remaining["train"]
    val = remaining["val"] or remaining["test"]
    if not val:
        split_by_id = generate_split(train) if by_person else generate_split_by_screening(train)
        val = [record for record in train if split_by_id[record.id] != "train"]
        train = [record for record in train if split_by_id[record.id] == "train"]
    test = [record for record in _merge_splits(splits) if record.id in holdout_ids]
    return {"train": train, "val": val, "test": test}


def compute_native_size(records: Sequence[ScanRecord]) -> tuple[int, int]:
    """Returns the smallest (height, width) that contains every scan, scaled down so that no side exceeds 1333."""
    max_hw = np.max([record.size_hw for record in records], axis=0)
    scale = min(1, _MAX_INPUT_SIDE_PX / max_hw.max())
    height, width = np.rint(max_hw * scale).clip(_MIN_INPUT_SIDE_PX).astype(int).tolist()
    return height, width


def _merge_splits(splits: Splits) -> list[ScanRecord]:
    return _sort_by_id(record for records in splits.values() for record in records)


def _sort_by_id(records: Iterable[ScanRecord]) -> list[ScanRecord]:
    return sorted(records, key=lambda record: record.id)
