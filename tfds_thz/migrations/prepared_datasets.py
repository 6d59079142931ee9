"""The cache keys and metadata of datasets that earlier releases prepared."""

import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from typing import Any

from tfds_thz.files.sources import compute_digest
from tfds_thz.migrations.split_rules import parse_legacy_name
from tfds_thz.names import parse_name

CARRIER_COLUMN_KEY_PART = "with carriers"
"""Added to the content digest if the people table has carrier flags.

Earlier releases ignored that column, so what they prepared from the same files must not be reused.
"""

LEGACY_MISREAD_SUFFIXES = (".tif", ".tiff")
"""Releases up to 0.2.2 may have stored the preview of such a file, so a legacy cache key is not valid for it."""

_LEGACY_RULES = {"intensity_rule": 1, "split_rule": 1}
"""Releases up to 0.2.2 had only these rules, and did not store them."""


def may_have_legacy_cache_key(intensity_rule: int, split_rule: int) -> bool:
    """Returns True if a dataset that a release up to 0.2.2 prepared is valid for these rules."""
    return {"intensity_rule": intensity_rule, "split_rule": split_rule} == _LEGACY_RULES


def compute_legacy_cache_key(file_hashes: Iterable[tuple[PurePosixPath, str]]) -> str:
    """Returns the key under which releases up to 0.2.2 prepared a source.

    Args:
      file_hashes: the path and SHA-256 of each file that those releases read: images with a suffix in
        `IMAGE_SUFFIXES`, Pascal VOC annotations and split lists.
    """
    return compute_digest(*sorted(f"{path.name} {sha256}" for path, sha256 in file_hashes))


def upgrade_metadata(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy of a prepared dataset's metadata, with defaults for the keys that earlier releases omitted.

    The exception is "names", whose upgrade needs the examples. See `upgrade_scan_names`.
    """
    return {**_LEGACY_RULES, "notes": [], "boxed_sessions": [], **metadata}


def upgrade_scan_names(
    metadata: Mapping[str, Any], subject_and_view_by_id: Mapping[str, tuple[str, str]]
) -> Mapping[str, Mapping[str, Any]]:
    """Returns `metadata["names"]`, reconstructing it for a dataset that was prepared before split rule 3.

    Such a dataset has `metadata["sessions"]` instead, for the scans that a people table listed.

    Args:
      metadata: the metadata of a prepared dataset.
      subject_and_view_by_id: the `subject` and `view` features of each example.

    Returns:
      The fields of a `ScanName` for each scan whose name does not follow from its id.
    """
    if "names" in metadata:
        return metadata["names"]
    session_by_id = metadata.get("sessions", {})
    fields_by_id = {}
    for image_id, (subject, view) in subject_and_view_by_id.items():
        name = parse_legacy_name(image_id)
        session = session_by_id.get(image_id)
        if session is not None:
            name = dataclasses.replace(name, subject=subject, view=view, session=session)
        elif name == parse_name(image_id):
            continue
        fields_by_id[image_id] = dataclasses.asdict(name)
    return fields_by_id
