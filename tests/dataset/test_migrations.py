"""Compatibility with the rules and prepared datasets of earlier releases."""

import io
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from tests.dataset.test_source import build_catalog
from tfds_thz.migrations.prepared_datasets import upgrade_scan_names
from tfds_thz.migrations.split_rules import select_split_keys
from tfds_thz.names import ScanName
from tfds_thz.scans.images import encode_png
from tfds_thz.splits.assignment import generate_split

SCAN_COUNT = 30


def make_dim_pngs(dtype, max_value):
    """Returns scans whose pixels, and so fingerprints, differ between the intensity rules."""
    rng = np.random.default_rng(0)
    return {f"{index}.png": encode_png(rng.integers(0, max_value, (12, 8), dtype)) for index in range(SCAN_COUNT)}


@pytest.mark.parametrize(("dtype", "max_value"), [(np.uint8, 100), (np.uint16, 4096)])
def test_generated_split_is_independent_of_intensity_rule(tmp_path, dtype, max_value):
    catalog = build_catalog(tmp_path, make_dim_pngs(dtype, max_value), unannotated_is_clean=True)
    legacy_catalog = build_catalog(tmp_path, unannotated_is_clean=True, intensity_rule=1)
    assert catalog.split_by_id == legacy_catalog.split_by_id == generate_split(legacy_catalog.records)
    assert catalog.split_by_id != generate_split(catalog.records)


def test_generated_split_uses_current_fingerprints_if_rule_1_rejects_a_scan(tmp_path):
    buffer = io.BytesIO()
    np.save(buffer, np.arange(96.0).reshape(12, 8))  # rule 1 requires floats in [0, 1]
    files = make_dim_pngs(np.uint8, 100) | {"floats.npy": buffer.getvalue()}
    catalog = build_catalog(tmp_path, files, unannotated_is_clean=True)
    assert catalog.split_by_id == generate_split(catalog.records)


def test_generated_split_decodes_each_image_once(tmp_path, monkeypatch):
    open_counts = Counter()
    open_image = Image.open

    def count_and_open_image(stream, **kwargs):
        open_counts[stream.getvalue()] += 1
        return open_image(stream, **kwargs)

    monkeypatch.setattr(Image, "open", count_and_open_image)
    catalog = build_catalog(tmp_path, make_dim_pngs(np.uint8, 100), unannotated_is_clean=True)
    assert catalog.split_kind == "generated"
    assert list(open_counts.values()) == [1] * SCAN_COUNT


@pytest.mark.parametrize(
    ("fingerprints", "legacy_fingerprints", "expected"),
    [
        (["a", "b"], ["x", "y"], ["x", "y"]),
        (["a", "b", "a"], ["x", "y", "z"], ["x", "y", "x"]),
        (["a", "b"], ["x", "x"], ["a", "b"]),
        (["a", "b"], ["x", ""], ["a", "b"]),
    ],
    ids=["distinct", "duplicate scan", "legacy collision", "legacy rejection"],
)
def test_select_split_keys(fingerprints, legacy_fingerprints, expected):
    assert select_split_keys(fingerprints, legacy_fingerprints) == expected


def test_scan_names_are_reconstructed_for_dataset_prepared_before_split_rule_3():
    subject_and_view_by_id = {"in_table": ("Ann", "back"), "7_front": ("", "front"), "front_8": ("", "")}
    fields_by_id = upgrade_scan_names({"sessions": {"in_table": "ann/1"}}, subject_and_view_by_id)
    assert {image_id: ScanName(**fields) for image_id, fields in fields_by_id.items()} == {
        "in_table": ScanName(subject="Ann", view="back", session="ann/1"),
        "front_8": ScanName(),  # rules 1 and 2 find a view only at the end of a name
    }
    assert upgrade_scan_names({"names": {}}, subject_and_view_by_id) == {}
