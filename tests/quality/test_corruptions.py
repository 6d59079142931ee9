"""Corruptions of synthetic scans, upscaled by 2 so that speckle is wider than a pixel, as in real scans."""

import re
import runpy
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from matplotlib import colormaps

import thz_jax
from tests.quality.scan_variants import fill_region, make_scans, resize_scan, round_trip_jpeg
from tfds_thz.errors import InputError
from thz_jax.inference.preprocessing import preprocess_image
from thz_jax.quality.checks import CHECKS
from thz_jax.quality.input_validation import InputValidator
from thz_jax.quality.line_artifacts import find_line_artifacts, sample_lines

SCRIPTS_DIRECTORY = Path(__file__).parents[2] / "scripts" / "checks"
CORRUPTIONS = runpy.run_path(SCRIPTS_DIRECTORY / "corruptions.py")
SIZE_HW = (384, 192)
OBJECT_XYXY = (76, 150, 116, 210)
TRAIN_SCANS = [resize_scan(scan, *SIZE_HW) for scan in make_scans(90, seed=1)]
UNSEEN_SCANS = [resize_scan(scan, *SIZE_HW) for scan in make_scans(60, seed=2)]
FITTED_VALIDATOR = InputValidator.from_scans(TRAIN_SCANS, SIZE_HW)
# Model files before format 5 have limits for the first 13 checks only.
LEGACY_VALIDATOR = FITTED_VALIDATOR.model_copy(
    update={"limits": {name: FITTED_VALIDATOR.limits[name] for name in list(CHECKS)[:13]}}
)
DEFAULT_VALIDATOR = InputValidator.from_defaults(SIZE_HW)


def get_cause(scan, validator=FITTED_VALIDATOR):
    return preprocess_image(np.ascontiguousarray(scan), validator, SIZE_HW, scan_size_hw=scan.shape).cause


def parse_position(cause, axis_name):
    return int(re.search(rf"corrupt near .*{axis_name} (\d+)", cause)[1])


@pytest.mark.parametrize("validator", [FITTED_VALIDATOR, LEGACY_VALIDATOR], ids=["fitted", "legacy"])
def test_valid_scans_pass(validator):
    transforms = (np.asarray, np.fliplr, round_trip_jpeg, lambda scan: resize_scan(scan, 300, 150))
    causes = [get_cause(transform(scan), validator) for scan in UNSEEN_SCANS for transform in transforms]
    assert sum(map(bool, causes)) <= 1


@pytest.mark.parametrize("fault", CORRUPTIONS["BAND_FAULTS"])
@pytest.mark.parametrize(("axis_name", "expected_centre"), [("row", 180), ("column", 96)])
@pytest.mark.parametrize("width_px", [6, 24])
def test_band_is_detected_and_located(fault, axis_name, expected_centre, width_px):
    for scan in UNSEEN_SCANS[:3]:
        cause = get_cause(CORRUPTIONS["add_band"](scan, OBJECT_XYXY, fault, f"{axis_name}s", width_px))
        assert abs(parse_position(cause, axis_name) - expected_centre) <= width_px / 2 + 3


@pytest.mark.parametrize(
    "validator", [FITTED_VALIDATOR, LEGACY_VALIDATOR, DEFAULT_VALIDATOR], ids=["fitted", "legacy", "default"]
)
@pytest.mark.parametrize("level", [0, 40, 255])
def test_stuck_line_is_detected_with_any_limits(validator, level):
    cause = get_cause(fill_region(UNSEEN_SCANS[0], np.s_[:, 90], level), validator)
    assert abs(parse_position(cause, "column") - 90) <= 1

    upscaled = resize_scan(UNSEEN_SCANS[0], 768, 384)
    cause = get_cause(fill_region(upscaled, np.s_[300:308], level), validator)
    assert abs(parse_position(cause, "row") - 304) <= 4 + 2 * 2, "in source pixels, to within 2 network pixels"


@pytest.mark.parametrize("corruption", ["a patch, black", "a patch, grey", "a patch, faint noise", "a patch, repeated"])
def test_patch_is_detected_and_located(corruption):
    cause = get_cause(CORRUPTIONS["LOCAL_CORRUPTIONS"][corruption](UNSEEN_SCANS[0], OBJECT_XYXY))
    assert "corrupt near" in cause
    for axis_name, (start, end) in {"column": OBJECT_XYXY[::2], "row": OBJECT_XYXY[1::2]}.items():
        if f"{axis_name} " in cause:
            assert start - 20 <= parse_position(cause, axis_name) <= end + 20


@pytest.mark.parametrize("corruption", ["zoom 1.3", "blur of σ 2", "a median filter of 5", "decibels, over 40 dB"])
def test_global_corruption_is_detected(corruption):
    corrupt_scan = CORRUPTIONS["GLOBAL_CORRUPTIONS"][corruption]
    assert all(get_cause(corrupt_scan(scan, OBJECT_XYXY)) for scan in UNSEEN_SCANS[:6])


def test_artifact_in_all_training_scans_is_accepted():
    def add_dead_column(scan):
        return fill_region(scan, np.s_[:, 90], 0)

    validator = InputValidator.from_scans(map(add_dead_column, TRAIN_SCANS[:30]), SIZE_HW)
    assert not get_cause(add_dead_column(UNSEEN_SCANS[0]), validator)


def test_default_limits_accept_black_border():
    """Without fitted limits, the border may be normal for the scanner."""
    scan = fill_region(fill_region(UNSEEN_SCANS[0], np.s_[:, :12], 0), np.s_[:12], 0)
    assert not get_cause(scan, DEFAULT_VALIDATOR)


@pytest.mark.parametrize("may_have_border", [False, True])
def test_jitted_line_artifacts_match_numpy(may_have_border):
    def compute_strengths(pixels):
        artifacts = find_line_artifacts(*sample_lines(pixels), may_have_border)
        return {name: artifact.strength for name, artifact in artifacts.items()}

    scan = fill_region(fill_region(UNSEEN_SCANS[1], np.s_[150:210, 76:116], 0), np.s_[:20], 0)
    jitted_strengths = jax.jit(compute_strengths)(scan.astype(np.float32))
    for name, expected in compute_strengths(scan).items():
        np.testing.assert_allclose(jitted_strengths[name], expected, atol=1e-3, rtol=1e-4)
        assert expected.max() > 0


def test_colour_image_requires_model_trained_on_colour(run):
    model = thz_jax.load(run, threshold=1)
    (scan,) = make_scans(1, seed=0)
    assert not model.input_validator.in_colour
    assert model.detect(np.dstack([scan] * 3)).verdict == "clear"

    result = model.detect(colormaps["bone"](scan, bytes=True))
    assert result.verdict == "UNSUITABLE"
    assert "in colour" in result.cause

    colour_validator = InputValidator.from_scans(TRAIN_SCANS[:30], SIZE_HW, in_colour=True)
    assert not preprocess_image(UNSEEN_SCANS[0], colour_validator, SIZE_HW, in_colour=True).cause


@pytest.mark.parametrize("name", CORRUPTIONS["HELD_OUT_CORRUPTIONS"])
def test_held_out_corruption_changes_only_the_surroundings_of_the_object(name):
    scan = UNSEEN_SCANS[0]
    corrupted = CORRUPTIONS["HELD_OUT_CORRUPTIONS"][name](scan, OBJECT_XYXY)
    assert corrupted.dtype == np.uint8
    assert (corrupted[150:210, 76:116] != scan[150:210, 76:116]).mean() > 0.5
    np.testing.assert_array_equal(corrupted[:40], scan[:40])


def test_dropped_lines_are_those_at_the_centre_of_the_object():
    scan = UNSEEN_SCANS[0]
    corruptions = CORRUPTIONS["LOCAL_CORRUPTIONS"]
    shorter = corruptions["40 rows dropped, the file shorter"](scan, OBJECT_XYXY)
    np.testing.assert_array_equal(shorter, np.vstack([scan[:160], scan[200:]]))
    padded = corruptions["16 columns dropped, padded"](scan, OBJECT_XYXY)
    np.testing.assert_array_equal(padded, np.hstack([np.zeros((384, 16)), scan[:, :88], scan[:, 104:]]))


def test_damage_script_prints_documented_counts(run, voc, monkeypatch, capsys):
    def run_script(*flags):
        monkeypatch.setattr(sys, "argv", ["damage.py", f"--model={run}", f"--source={voc}", *flags])
        runpy.run_path(SCRIPTS_DIRECTORY / "damage.py")["main"]()
        return capsys.readouterr().out

    monkeypatch.syspath_prepend(SCRIPTS_DIRECTORY)
    assert "Rejected val scans: 0 of 12 unchanged" in run_script("--threats=0")

    stdout = run_script("--threats=1", "--forms", "colour map `hot`", "saved at 2 times")
    assert "| global: colour map `hot` | 1 | 0 | 1 | 0 |" in stdout
    assert "| global: saved at 2 times the size | 1 | 0 | 1 | 0 |" in stdout
    assert "| global: saved at 2 times the size, with --scan-size | 0 |" in stdout
    assert "patch" not in stdout

    with pytest.raises(InputError, match="'rain' matches no form"):
        run_script("--forms=rain")
