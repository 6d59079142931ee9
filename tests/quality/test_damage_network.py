"""The damage network, its threshold rule, and its training command."""

import hashlib
import importlib
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from scipy import ndimage, signal

from tests.quality.scan_variants import make_scans, resize_scan
from tfds_thz.errors import InputError
from thz_jax.quality.damage_limit import NETWORK_VERSION
from thz_jax.quality.damage_network import (
    CELL_SIZE_PX,
    CONV_LAYERS,
    RECEPTIVE_FIELD_PX,
    SHIPPED_WEIGHTS_PATH,
    DamageNetwork,
    apply_network,
    load_damage_network,
)

NETWORK = load_damage_network()


def make_pixels(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


compute_batch_logits = jax.jit(NETWORK.compute_logits, static_argnames="optimized")


def compute_logits(pixels):
    return np.asarray(compute_batch_logits(pixels[None], np.array([[0, 0, *pixels.shape[::-1]]], np.int32)))[0]


@pytest.fixture
def import_script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    return importlib.import_module


def test_shipped_weights_belong_to_their_format_version():
    """Models store a threshold for these weights, so new weights need a new `NETWORK_VERSION`."""
    checksum = hashlib.sha256(SHIPPED_WEIGHTS_PATH.read_bytes()).hexdigest()[:16]
    assert (NETWORK_VERSION, checksum) == (2, "4776341414d1de8a")


@pytest.mark.parametrize("optimized", [True, False])
def test_network_matches_scipy_correlation(optimized):
    pixels = make_pixels(62, 54)
    features = np.dstack([np.sqrt(pixels / 64 + 1 / 16) - 0.25, pixels / (pixels + 4.0)])
    for layer in CONV_LAYERS:
        kernels = NETWORK.parameters[f"{layer.name}.kernel"].T
        kernel_size, stride = layer.kernel_size, layer.stride
        if layer.name == "stem":  # its inputs are 3 × 3 blocks of two tone curves of 2 × 2 pixels
            kernels = kernels.reshape(-1, 3, 3, 2, 2, 2).transpose(0, 1, 4, 2, 5, 3)
            kernel_size, stride = 6, 4
        kernels = kernels.reshape(layer.out_channels, kernel_size, kernel_size, -1)
        outputs = np.dstack([signal.correlate(features, kernel, "valid") for kernel in kernels])
        outputs = np.maximum(outputs[::stride, ::stride] + NETWORK.parameters[f"{layer.name}.bias"], 0)
        features = outputs + features[1:-1, 1:-1] if layer.is_residual else outputs
    expected = features @ NETWORK.parameters["head.kernel"] + NETWORK.parameters["head.bias"]
    assert expected.shape == (3, 2)
    logits = jax.jit(apply_network, static_argnums=2)(NETWORK.parameters, pixels[None], optimized)
    np.testing.assert_allclose(logits[0], expected, rtol=1e-4, atol=1e-3)


def test_each_region_of_a_batch_is_scored_like_an_image_of_its_own():
    pixels = make_pixels(2, 96, 96)
    regions_xyxy = np.array([[0, 0, 96, 96], [7, 20, 15, 37]], np.int32)
    logits = np.asarray(compute_batch_logits(pixels, regions_xyxy))
    np.testing.assert_allclose(logits[0], compute_logits(pixels[0]), rtol=1e-4, atol=1e-3)
    expected = np.full((12, 12), -np.inf)
    expected[:3, :1] = compute_logits(pixels[1, 20:37, 7:15])
    np.testing.assert_allclose(logits[1], expected, rtol=1e-4, atol=1e-3)

    peaks = jax.jit(NETWORK.find_peaks)(pixels, regions_xyxy)
    np.testing.assert_allclose(peaks.score, logits.max(axis=(1, 2)), rtol=1e-4, atol=1e-3)
    row, column = np.unravel_index(logits[0].argmax(), (12, 12))
    region_y = min(24 + 8 * expected[:, 0].argmax(), 37)
    assert peaks.position_xy.tolist() == [[8 * column + 4, 8 * row + 4], [11, region_y]]


@pytest.mark.parametrize(("size_hw", "expected_hw"), [((880, 335), (110, 42)), ((17, 8), (3, 1)), ((1, 1), (1, 1))])
def test_each_cell_has_a_logit(size_hw, expected_hw):
    logits = compute_logits(make_pixels(*size_hw))
    assert (logits.shape, logits.dtype) == (expected_hw, np.float32)


def test_receptive_field_is_centred_on_its_cell():
    pixels = make_pixels(96, 96)
    margin_px = (RECEPTIVE_FIELD_PX - CELL_SIZE_PX) // 2
    window = pixels[40 - margin_px : 48 + margin_px, 32 - margin_px : 40 + margin_px]
    expected = jax.jit(apply_network)(NETWORK.parameters, window[None]).item()
    assert compute_logits(pixels)[5, 4] == pytest.approx(expected, rel=1e-4, abs=1e-3)


@pytest.mark.parametrize(
    "corrupt_scan",
    [np.zeros_like, lambda scan: ndimage.uniform_filter1d(scan, 21, axis=1), lambda scan: np.roll(scan, 40, axis=1)],
    ids=["black", "motion_blur", "shifted"],
)
def test_shipped_network_scores_a_damaged_patch_higher(corrupt_scan):
    for scan in make_scans(3, seed=0):
        valid = resize_scan(scan, 576, 288)  # speckle as wide as in real scans
        damaged = valid.copy()
        damaged[220:290, 90:150] = corrupt_scan(valid)[220:290, 90:150]
        cells = np.s_[26:38, 10:20]  # the patch and its edges
        assert compute_logits(damaged)[cells].max() > compute_logits(valid)[cells].max() + 3


def test_edges_are_mirrored():
    pixels = make_pixels(17, 8)
    padded = np.pad(pixels, [(19, 26), (19, 19)], mode="symmetric")
    expected = jax.jit(apply_network)(NETWORK.parameters, padded[None])[0]
    np.testing.assert_allclose(compute_logits(pixels), expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("scan_count", [10, 100, 2000])
def test_threshold_rejects_few_new_valid_scans(scan_count):
    rng = np.random.default_rng(0)
    thresholds = [NETWORK.fit_threshold(rng.gumbel(NETWORK.reference_score, 0.8, scan_count)) for _ in range(50)]
    new_scores = rng.gumbel(NETWORK.reference_score, 0.8, (2000, 1))
    assert (new_scores > thresholds).mean() <= 0.005


def test_threshold_ignores_a_few_damaged_training_scans():
    scores = np.random.default_rng(0).normal(NETWORK.reference_score, 1, 1000)
    assert NETWORK.fit_threshold([*scores, 50, 60, 70]) == pytest.approx(NETWORK.fit_threshold(scores), abs=0.3)


def test_unsuited_scanner_has_no_threshold():
    assert NETWORK.fit_threshold([NETWORK.reference_score + 10] * 100) is None
    assert NETWORK.fit_threshold([]) is None


def test_weights_round_trip(tmp_path):
    path = tmp_path / "weights.safetensors"
    path.write_bytes(DamageNetwork(NETWORK.parameters, reference_score=-1.25).serialize())
    loaded = load_damage_network(path)
    assert loaded.reference_score == -1.25
    np.testing.assert_equal(loaded.parameters, NETWORK.parameters)


def test_other_format_version_is_rejected(tmp_path):
    path = tmp_path / "weights.safetensors"
    safetensors.numpy.save_file(NETWORK.parameters, path, {"format_version": "99"})
    with pytest.raises(InputError, match="format_version 99, expected 2"):
        load_damage_network(path)


def test_every_fault_changes_the_window_and_not_its_source(import_script):
    simulation = import_script("damage_simulation")
    context = make_pixels(196, 196)
    context.flags.writeable = False
    rng = np.random.default_rng(0)
    for fault in simulation.FAULTS:
        windows = [simulation.apply_fault(context, fault, rng) for _ in range(10)]
        assert {window.shape for window in windows if window is not None} == {(80, 80)}


def test_fault_without_a_trace_is_not_labelled_as_damage(import_script):
    simulation = import_script("damage_simulation")
    black_fill = simulation.FAULTS[0]
    assert simulation.apply_fault(np.zeros((196, 196), np.uint8), black_fill, np.random.default_rng(0)) is None


def test_resumed_training_equals_uninterrupted_training(import_script, monkeypatch, tmp_path):
    training = import_script("train_damage_network")
    scans = [(scan, np.array([[30, 60, 60, 100]])) for scan in make_scans(3, seed=0)]
    monkeypatch.setattr(training, "SAVE_INTERVAL_STEPS", 2)
    train_steps = []
    build_train_step = training.build_train_step

    def build_train_step_once(*args):
        """Shares one compiled step among the runs."""
        if not train_steps:
            train_steps.append(build_train_step(*args))
        return train_steps[0]

    def run_until_interrupted(state):
        if state.step == 3:
            raise KeyboardInterrupt
        return train_steps[0](state)

    monkeypatch.setattr(training, "build_train_step", build_train_step_once)
    training.train_network(scans, tmp_path / "uninterrupted", step_count=4, seed=0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(training, "build_train_step", lambda *_: run_until_interrupted)
        training.train_network(scans, tmp_path / "resumed", step_count=4, seed=0)
    resumed_path = tmp_path / "resumed" / "damage_network.safetensors"
    intermediate = safetensors.numpy.load_file(resumed_path)
    training.train_network(scans, tmp_path / "resumed", step_count=4, seed=0)

    expected = safetensors.numpy.load_file(tmp_path / "uninterrupted" / "damage_network.safetensors")
    np.testing.assert_equal(safetensors.numpy.load_file(resumed_path), expected)
    assert not np.array_equal(intermediate["stem.kernel"], expected["stem.kernel"])
