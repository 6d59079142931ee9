"""The options for reading an annotated source, and their command-line flags."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from tfds_thz.classes import build_label_map
from tfds_thz.errors import InputError
from tfds_thz.scans.intensity import LATEST_INTENSITY_RULE, IntensityRule

ResizedLabels = Literal["refuse", "scale", "keep"]
SplitRule = Literal[1, 2, 3]
"""The version of the split algorithm. Each run stores it, so that its splits never change.

`tfds_thz.migrations.split_rules` describes the earlier versions.
"""
LATEST_SPLIT_RULE: SplitRule = 3


@dataclass(frozen=True)
class ReadOptions:
    """How a source is read. The values, in field order, are part of the cache key of a prepared dataset."""

    classes: Sequence[str] | None = None
    """The class names in label order. None selects the public dataset's, or the source's list if it uses others."""
    unannotated_is_clean: bool = False
    """Whether an image without annotations is a clean scan, instead of an error."""
    resized_labels: ResizedLabels = "refuse"
    """How to handle boxes that were annotated at another image size."""
    intensity_rule: IntensityRule = LATEST_INTENSITY_RULE
    split_rule: SplitRule = LATEST_SPLIT_RULE

    def __post_init__(self) -> None:
        if self.classes is not None:
            build_label_map(self.classes)  # validates the names
        literal_types = {"resized_labels": ResizedLabels, "intensity_rule": IntensityRule, "split_rule": SplitRule}
        for field_name, literal_type in literal_types.items():
            value = getattr(self, field_name)
            if value not in get_args(literal_type):
                raise InputError(f"{field_name} must be one of {get_args(literal_type)}, not {value!r}")


def parse_name_list(text: str) -> tuple[str, ...]:
    """Splits a comma-separated list into stripped, non-empty names."""
    return tuple(name.strip() for name in text.split(",") if name.strip())


def add_source_flags(parser: argparse._ActionsContainer) -> None:
    """Adds the flags that control how a source is read to a parser or argument group."""
    parser.add_argument("--classes", type=parse_name_list, metavar="A,B", help="class names in the order of their ids")
    parser.add_argument(
        "--unannotated-is-clean",
        "--unannotated_is_clean",
        action="store_true",
        help="treat an image without annotations as a clean scan",
    )
    parser.add_argument(
        "--resized-labels",
        choices=get_args(ResizedLabels),
        default="refuse",
        help="how to handle boxes that were annotated at another image size (default: refuse)",
    )
    parser.add_argument(
        "--people", metavar="CSV", help="table of each scan's person and view (default: the source's people.csv)"
    )
