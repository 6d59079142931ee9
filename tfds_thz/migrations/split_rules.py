"""Split rules 1 and 2, which define the splits of runs from earlier releases, and what rule 3 inherits from them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tfds_thz.migrations.intensity_rules import DTYPE_RANGE_RULE
from tfds_thz.names import ScanName, parse_public_name

SPLIT_KEY_INTENSITY_RULE = DTYPE_RANGE_RULE
"""A generated split hashes the pixels under this rule, so that models of every intensity rule share one split."""

_VIEW_SUFFIX_PATTERN = re.compile(r"(?P<session>.+)[_/-](?P<view>front|back)", re.IGNORECASE)


@dataclass(frozen=True)
class SplitRuleFeatures:
    """The behaviour that differs between split rules. The latest rule has every feature."""

    reads_layout: bool
    """Whether COCO files, directory names and file name prefixes define splits, in addition to lists and YAML."""
    groups_by_person: bool
    """Whether a generated split keeps each person together, and not only each sitting."""
    parses_full_paths: bool
    """Whether views are found anywhere in a path and Roboflow's suffixes are removed. See `parse_legacy_name`."""
    people_table_overrides_sittings: bool
    """Whether the scans in a people table are grouped by person only, regardless of their file names."""
    fingerprints_carriers: bool
    """Whether the dataset fingerprint covers carrier flags that do not follow from the ids and boxes."""


def get_split_rule_features(split_rule: int) -> SplitRuleFeatures:
    """Returns the features of split rule 1, 2 or 3."""
    return SplitRuleFeatures(
        reads_layout=split_rule >= 2,
        groups_by_person=split_rule >= 2,
        parses_full_paths=split_rule >= 3,
        people_table_overrides_sittings=split_rule >= 3,
        fingerprints_carriers=split_rule >= 3,
    )


def parse_legacy_name(image_id: str) -> ScanName:
    """Parses a name as split rules 1 and 2 do: the view must be last, and Roboflow's suffixes are not removed."""
    if public_name := parse_public_name(image_id):
        return public_name
    if match := _VIEW_SUFFIX_PATTERN.fullmatch(image_id):
        return ScanName(view=match["view"].lower(), session=match["session"], sitting=match["session"])
    return ScanName()


def select_split_keys(fingerprints: Sequence[str], legacy_fingerprints: Sequence[str]) -> list[str]:
    """Returns the fingerprint that represents each scan in a generated split.

    These are the legacy fingerprints, provided that they exist and distinguish all scans that `fingerprints` do.
    Otherwise they are `fingerprints`.

    Args:
      fingerprints: one per scan, under the requested intensity rule. Scans that share one get the first scan's key.
      legacy_fingerprints: one per scan, under `SPLIT_KEY_INTENSITY_RULE`. Empty if that rule rejects the scan.
    """
    key_by_fingerprint: dict[str, str] = {}
    for fingerprint, legacy_fingerprint in zip(fingerprints, legacy_fingerprints, strict=True):
        key_by_fingerprint.setdefault(fingerprint, legacy_fingerprint)
    distinct_keys = set(key_by_fingerprint.values()) - {""}
    if len(distinct_keys) < len(key_by_fingerprint):
        return list(fingerprints)
    return [key_by_fingerprint[fingerprint] for fingerprint in fingerprints]
