"""Tests `Model.extract_features` and `Model.compute_heatmap`."""

from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.quality.scan_variants import make_scans
from tests.quality.test_scan_size import VALIDATOR
from tests.support import make_random_variables
from thz_jax import InputError, Model
from thz_jax.detectors.compact import CompactSettings
from thz_jax.detectors.interface import Detector, DetectorSettings
from thz_jax.inference.ensemble import EnsembleMember, build_ensemble
from thz_jax.inference.model_file import ModelCard
from thz_jax.nets.backbone import Backbone, BackboneSettings
from thz_jax.ops.heatmaps import render_anchor_scores
from thz_jax.structures.batch import ScoredBoxes

CANVAS_HW = (192, 96)
SCAN = make_scans(3, seed=3)[2]


class PoolingBackbone(Backbone):
    """Its one channel is the mean intensity of each cell, from 0 to 1."""

    def __call__(self, x, train=False):
        intensities = 0.226 * x + 0.449
        return {
            level: nn.avg_pool(intensities, (2**level,) * 2, (2**level,) * 2, [(0, 2**level - 1)] * 2)
            for level in (3, 4)
        }


class PoolingSettings(BackboneSettings):
    kind: Literal["pooling"] = "pooling"

    def build(self, stages):
        return PoolingBackbone(stages)


class FixedBoxDetector(Detector):
    """Has no backbone, and implements only `candidates`."""

    def candidates(self, images, fast):
        boxes_xyxy = jnp.array([[[10.0, 20, 30, 60], [20, 50, 40, 70], [0, 0, 96, 192]]])
        return ScoredBoxes(boxes_xyxy, jnp.array([[0.75, 0.5, 0]]), jnp.zeros((1, 3), int))


class FixedBoxSettings(DetectorSettings):
    kind: Literal["fixed_box"] = "fixed_box"

    def build(self, num_classes, dtype=jnp.float32):
        return FixedBoxDetector(self, num_classes, dtype)


def make_card(settings):
    return ModelCard(model=settings, classes=("a",), input_hw=CANVAS_HW, step=0, trained_on=(), suitability=VALIDATOR)


def make_intensity_model(zoom):
    """Returns a `compact` model whose objectness logit is 6 * intensity + log(0.01) at each point."""
    settings = CompactSettings(pretrained="", backbone=PoolingSettings(), head_width=1, head_depth=1, zoom=zoom)
    variables = jax.tree.map(np.zeros_like, make_random_variables(settings.build(1)))
    params = variables["params"]
    for name in ("lateral3_norm", "head0_norm"):
        params[name]["scale"][:] = variables["batch_stats"][name]["var"][:] = 1
    params["lateral3"]["kernel"][:] = params["head0"]["kernel"][1, 1] = 1
    params["out"]["kernel"][..., 0] = 6
    return Model(make_card(settings), variables)


def draw_blob(size_hw, center_yx, sigma_px):
    offsets = np.moveaxis(np.indices(size_hw), 0, -1) + 0.5 - center_yx
    return np.uint8(np.rint(255 * np.exp(-(offsets**2).sum(axis=-1) / (2 * sigma_px**2))))


def compute_centroid_yx(heatmap):
    weights = (heatmap - np.median(heatmap)).clip(0).astype(float)
    return ((np.indices(heatmap.shape) + 0.5) * weights).sum(axis=(1, 2)) / weights.sum()


@pytest.mark.parametrize("zoom", [0.7, 1, 1.5])
def test_heatmap_is_aligned_through_letterbox_and_zoom(zoom):
    model = make_intensity_model(zoom)
    for size_hw, scale in (((192, 96), 1), ((384, 150), 2), ((301, 288), 3), ((96, 40), 0.5)):
        center_yx = np.array(size_hw) * (0.7, 0.55)
        heatmap = model.compute_heatmap(draw_blob(size_hw, center_yx, sigma_px=10 * scale))
        assert (heatmap.shape, heatmap.dtype) == (size_hw, np.float32)
        # The tolerance is less than half a pixel of the canvas, where the points are 5 to 11 pixels apart.
        np.testing.assert_allclose(compute_centroid_yx(heatmap), center_yx, atol=0.4 * scale)


def test_cropped_border_shifts_heatmap_and_leaves_features_unchanged():
    model = make_intensity_model(zoom=0.7)
    padding = ((60, 8), (20, 84))
    padded_scan = np.pad(SCAN, padding)
    assert model.preprocessor.preprocess_image(padded_scan).window_xyxy.tolist() == [20, 60, 116, 252]
    np.testing.assert_array_equal(model.compute_heatmap(padded_scan), np.pad(model.compute_heatmap(SCAN), padding))
    np.testing.assert_equal(model.extract_features(padded_scan), model.extract_features(SCAN))


def test_features_are_backbone_outputs_without_letterbox_padding():
    scan = draw_blob((192, 64), (100, 30), sigma_px=10)
    feature_maps = make_intensity_model(zoom=1).extract_features(scan)
    assert list(feature_maps) == [3, 4]
    for level, features in feature_maps.items():
        stride = 2**level
        expected = scan.reshape(192 // stride, stride, 64 // stride, stride, 1).mean(axis=(1, 3)) / 255
        assert features.dtype == np.float32
        np.testing.assert_allclose(features, expected, atol=0.003)


def test_ensemble_concatenates_features_and_averages_heatmaps():
    models = [make_intensity_model(zoom) for zoom in (1, 1.5)]
    members = [EnsembleMember("", model.card, model.variables, 1 + 2 * index) for index, model in enumerate(models)]
    ensemble = Model(*build_ensemble(members, vote_power=2))
    scan = draw_blob(CANVAS_HW, (130, 40), sigma_px=16)
    first_heatmap, second_heatmap = (model.compute_heatmap(scan) for model in models)
    expected = np.sqrt((first_heatmap**2 + 3 * second_heatmap**2) / 4)
    np.testing.assert_allclose(ensemble.compute_heatmap(scan), expected, atol=1e-5)

    features = ensemble.extract_features(scan)[3]
    assert features.shape == (24, 12, 2)
    np.testing.assert_allclose(features[..., :1], models[0].extract_features(scan)[3], atol=1e-6)
    np.testing.assert_allclose(features[..., 1], features[..., 0], atol=0.05)


def test_minimal_plugin_gets_box_heatmap_and_error_for_features():
    model = Model(make_card(FixedBoxSettings()), {})
    expected = np.zeros(CANVAS_HW, np.float32)
    expected[50:70, 20:40] = 0.5
    expected[20:60, 10:30] = 0.75
    np.testing.assert_array_equal(model.compute_heatmap(SCAN), expected)
    with pytest.raises(InputError, match=r"FixedBoxDetector calls no submodule named `backbone`.*extract_features"):
        model.extract_features(SCAN)


@pytest.mark.parametrize("method", [Model.extract_features, Model.compute_heatmap])
def test_unreadable_or_multiple_scans_raise_input_error(method, tmp_path):
    model = Model(make_card(FixedBoxSettings()), {})
    with pytest.raises(InputError, match=r"missing\.png: "):
        method(model, tmp_path / "missing.png")
    for invalid_input in (b"no image", tmp_path, [SCAN, SCAN], np.stack([SCAN, SCAN])):
        with pytest.raises(InputError, match=r"\w"):
            method(model, invalid_input)


def test_anchor_scores_peak_at_anchor_centers():
    scores_by_level = {3: np.zeros((1, 8, 4, 2), np.float32), 5: np.zeros((1, 2, 1, 2), np.float32)}
    scores_by_level[3][0, 1, 2, 1] = 1
    scores_by_level[5][0, 1, 0, 0] = 0.5
    heatmap = jax.jit(render_anchor_scores, static_argnums=1)(scores_by_level, (60, 30))[0]
    ys, xs = np.indices((60, 30)) + 0.5
    expected_level3 = (1 - np.abs(ys - 12) / 8).clip(0) * (1 - np.abs(xs - 20) / 8).clip(0)
    expected_level5 = 0.5 * ((ys - 16) / 32).clip(0, 1)
    np.testing.assert_allclose(heatmap, np.maximum(expected_level3, expected_level5), atol=1e-6)
