"""The `data` section of a config: which scans to load, and how."""

import os
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, model_validator

from tfds_thz.classes import CLASSES, build_label_map
from tfds_thz.options import LATEST_SPLIT_RULE, ResizedLabels, SplitRule
from tfds_thz.scans.intensity import LATEST_INTENSITY_RULE, IntensityRule
from thz_jax.structures.schema import Schema

SINGLE_CLASS = ("object",)
"""The class names of a class-agnostic model."""


def _check_size_length(size: tuple[int, ...]) -> tuple[int, ...]:
    if len(size) not in (0, 2):
        raise ValueError(f"expected (height, width) or (), got {size}")
    return size


def _convert_paths(value: object) -> object:
    """Converts a path, or each path in a list, to a string. Other values are left to pydantic."""
    if isinstance(value, list | tuple):
        return tuple(map(_convert_paths, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Size = Annotated[tuple[Annotated[int, Field(ge=32, le=8000)], ...], AfterValidator(_check_size_length)]
"""(height, width) in pixels, or () if unset."""


class DataSettings(Schema):
    """The source of a dataset, its splits and its loading.

    Attributes:
      source: a directory, a zip archive or "synthetic". Several are given as a list or a comma-separated string,
        oldest first. If empty, the public dataset in TFDS's data directory.
      classes: the class names. With the default, a class list in the source takes precedence.
      single_class: merge all classes into one, for class-agnostic detection.
      unannotated_is_clean: treat a scan without an annotation file as having no objects.
      resized_labels: how to treat an annotation whose image size differs from that of its scan.
      people: the path of a CSV file that gives the subject and view of each scan.
      holdout_subjects: the subjects whose scans form the test split.
      holdout_fold: (1-based fold number, fold count) of the screenings that form the test split. Cross-validation sets
        it. It is serialized only if set, since directories of sweeps are named by a hash of the other fields.
      intensity_rule: the version of the intensity normalization.
      split_rule: the version of the algorithm that generates splits.
      input_size: the network's input size. If unset, it is derived from the training scans.
      max_scans: the maximum number of scans in each split, or 0 for no limit.
      cache_mb: the capacity of the cache of decoded scans.
      workers: the number of loader threads, or 0 for one per core, up to 12.
    """

    source: Annotated[str | tuple[str, ...], BeforeValidator(_convert_paths)] = ""
    classes: tuple[str, ...] = CLASSES
    single_class: bool = False
    unannotated_is_clean: bool = False
    resized_labels: ResizedLabels = "refuse"
    people: str = ""
    holdout_subjects: tuple[str, ...] = ()
    holdout_fold: tuple[int, int] | None = Field(default=None, exclude_if=lambda value: value is None)
    intensity_rule: IntensityRule = LATEST_INTENSITY_RULE
    split_rule: SplitRule = LATEST_SPLIT_RULE
    input_size: Size = ()
    max_scans: NonNegativeInt = 0
    cache_mb: NonNegativeInt = 2048
    workers: NonNegativeInt = 0

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        build_label_map(self.classes)  # raises for invalid or duplicate names
        if self.holdout_fold and not 1 <= self.holdout_fold[0] <= self.holdout_fold[1]:
            raise ValueError(f"holdout_fold must be (number, count) with 1 <= number <= count, got {self.holdout_fold}")
        if self.holdout_fold and self.holdout_subjects:
            raise ValueError("holdout_fold and holdout_subjects are mutually exclusive")
        return self

    @property
    def detected_classes(self) -> tuple[str, ...]:
        """The class names that the model predicts."""
        return SINGLE_CLASS if self.single_class else self.classes
