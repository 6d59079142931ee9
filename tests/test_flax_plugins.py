"""Tests that ordinary Linen and NNX modules work as plug-ins, through training, saving, loading and export."""

import runpy
from functools import partial
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.traverse_util import flatten_dict

import thz_jax
from tests.commands.test_export import RUNNERS, SCAN, check_export_matches_model
from tests.support import make_tiny_settings
from tests.test_api import read_python_blocks
from thz_jax.config import resolve_settings
from thz_jax.data.dataset import open_dataset
from thz_jax.detectors.interface import (
    Detector,
    DetectorSettings,
    compute_training_losses,
    init_variables,
    make_dummy_batch,
)
from thz_jax.inference.model_file import (
    ModelCard,
    check_model_can_be_saved,
    compute_weights_checksum,
    read_model,
    round_trip_weights,
    save_model,
)
from thz_jax.structures.batch import ScoredBoxes
from thz_jax.training.checkpoints import CheckpointStore
from thz_jax.training.initialization import load_initial_weights
from thz_jax.training.run_directory import RunDirectory
from thz_jax.training.settings import TrainSettings
from thz_jax.training.step import create_train_state, make_train_step
from thz_jax.training.trainer import Trainer

(NNX_SOURCE,) = (block for block in read_python_blocks("extending.md") if "nnx.List" in block)
BATCH = make_dummy_batch((8, 8))


class LinenDetector(Detector):
    """Uses Flax's own layers and every kind of variable, and predicts one box."""

    @nn.compact
    def __call__(self, images, train):
        kernel_init = nn.with_partitioning(nn.initializers.normal(1), (None, None, None, "model"))
        x = nn.Conv(4, (3, 3), kernel_init=kernel_init, param_dtype=jnp.bfloat16)(self.normalize_pixels(images.pixels))
        x = nn.BatchNorm(use_running_average=not train)(x)
        x = nn.Dropout(0.5, deterministic=not train)(x)
        self.sow("activations", "hidden", x)
        x = self.perturb("hidden", x)
        step_count = self.variable("counters", "step_count", jnp.zeros, (), jnp.int32)
        if train:
            step_count.value += 1
        table = self.variable("constants", "table", lambda: jnp.array([0.25, 0.5])).value
        logits = self.param("gain", lambda _: 0.5) * nn.relu(x).mean(axis=(1, 2, 3))
        return logits + table[(logits > 0).astype(int)]

    def loss(self, images, targets, train):
        return {"logit": self(images, train)}

    def candidates(self, images, fast):
        scores = jax.nn.sigmoid(self(images, False))[:, None] * jnp.array([1, 0.5])
        boxes_xyxy = jnp.broadcast_to(jnp.array([[0.0, 0, 20, 20], [30, 30, 50, 60]]), (*scores.shape, 4))
        return ScoredBoxes(boxes_xyxy, scores, jnp.zeros(scores.shape, int))


class LinenSettings(DetectorSettings):
    kind: Literal["linen"] = "linen"

    def build(self, num_classes, dtype=jnp.float32):
        return LinenDetector(self, num_classes, dtype)


class NnxNoise(nnx.Module):
    def __init__(self, rngs):
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.rngs = rngs

    def __call__(self, x):
        return self.dropout(x, deterministic=False), jax.random.normal(self.rngs.noise(), x.shape)


class NoiseDetector(Detector):
    @nn.compact
    def loss(self, images, targets, train):
        ones = jnp.ones(64)
        nnx_dropout, nnx_noise = nnx.bridge.to_linen(NnxNoise)(ones)
        return {
            "linen_dropout": nn.Dropout(0.5, deterministic=False)(ones),
            "linen_noise": jax.random.normal(self.make_rng("noise"), ones.shape),
            "nnx_dropout": nnx_dropout,
            "nnx_noise": nnx_noise,
        }


class UnsavableDetector(LinenDetector):
    @nn.compact
    def __call__(self, images, train):
        return self.param("pair", lambda _: (jnp.ones(1), jnp.ones(2)))[0]


class UnsavableSettings(DetectorSettings):
    kind: Literal["unsavable"] = "unsavable"

    def build(self, num_classes, dtype=jnp.float32):
        return UnsavableDetector(self, num_classes, dtype)


def make_card(**fields):
    return ModelCard(model=LinenSettings(), classes=("a",), input_hw=SCAN.shape, step=0, trained_on=(), **fields)


def init_linen_variables():
    return jax.jit(init_variables, static_argnums=0)(LinenSettings().build(1), jax.random.key(0, impl="rbg"))


def assert_variables_equal(actual, expected):
    jax.tree.map(partial(np.testing.assert_array_equal, strict=True), actual, expected)


def test_every_random_stream_depends_on_step_key():
    detector = NoiseDetector(None, 1)
    variables = jax.eval_shape(lambda: init_variables(detector, jax.random.key(0)))
    draw_noise = jax.jit(lambda seed: compute_training_losses(detector, variables, BATCH, jax.random.key(seed))[0])
    first, second = draw_noise(0), draw_noise(1)
    assert len({noise.tobytes() for noise in [*first.values(), *second.values()]}) == 8
    assert_variables_equal(draw_noise(0), first)


@pytest.mark.parametrize("microbatch_count", [1, 2])
def test_train_step_updates_state_and_keeps_dtypes(microbatch_count):
    optimizer = optax.sgd(0.1)
    initial_state = jax.device_get(create_train_state(init_linen_variables(), optimizer, ema_decay=0.9))
    settings = TrainSettings(average_decay=0.9)
    train_step = make_train_step(LinenSettings().build(1), optimizer, settings, 0, microbatch_count)
    state = jax.device_put(initial_state)
    for _ in range(3):
        state, _ = train_step(state, [BATCH] * microbatch_count)
    variables = state.inference_variables
    assert set(variables) == {"params", "batch_stats", "counters", "constants"}
    assert variables["counters"]["step_count"] == 3 * microbatch_count
    assert variables["params"]["gain"] < 0.5
    assert variables["params"]["Conv_0"]["kernel"].dtype == np.float32
    assert jax.tree.map(lambda leaf: leaf.dtype, state) == jax.tree.map(lambda leaf: leaf.dtype, initial_state)


@pytest.mark.parametrize("file_format", RUNNERS)
def test_linen_plugin_export_matches_model(tmp_path, file_format):
    save_model(tmp_path / "model.safetensors", make_card(stored_kernels="int8"), init_linen_variables())
    check_export_matches_model(tmp_path, file_format, SCAN, tmp_path, atol=1e-4)


@pytest.mark.parametrize("weight_dtype", ["float32", "float16", "int8"])
def test_model_file_and_checkpoint_preserve_keys_shapes_and_dtypes(tmp_path, weight_dtype):
    vector = np.float32([0.1, 0.2])
    variables = {
        "params": {
            "scalar": np.array(0.3, np.float32),
            "list": {0: {"kernel": np.float32([[127, -127], [3, 5]])}, 10: {"bias": vector}},
            "names": {"0": vector, "a/b": 2 * vector, "c": 3 * vector, "c:step": 4 * vector, "c:shape": 5 * vector},
        },
        "frozen": {"indices": np.int32([[1, 2**24 + 1]]), "mask": np.float32([[0, -np.inf], [0.1, -1e9]])},
        "state": {"variance": np.float32([[1e-9], [0.3]]), "flags": np.eye(2, dtype=bool), "code": np.array(3, "i1")},
    }
    card = make_card(stored_kernels=weight_dtype)
    check_model_can_be_saved(card.model, variables)
    save_model(tmp_path / "model.safetensors", card, variables)
    _, loaded_variables = read_model(tmp_path / "model.safetensors")
    assert_variables_equal(loaded_variables, variables)
    assert_variables_equal(round_trip_weights(card, variables), variables)
    assert compute_weights_checksum(loaded_variables) == compute_weights_checksum(variables)

    store = CheckpointStore(tmp_path / "checkpoints")
    store.save(variables, {})
    assert_variables_equal(store.restore(variables)[0], variables)


def test_save_check_lists_every_unsupported_value():
    variables = {
        "params": {"empty": np.zeros((0, 3)), "complex": np.zeros(2, np.complex64), 0.5: np.zeros(2)},
        "state": {"key": jax.eval_shape(jax.random.key, 0)},
    }
    settings = LinenSettings().model_copy(update={"nms_iou": np.zeros(2)})
    with pytest.raises(thz_jax.InputError, match="kind 'linen' cannot be saved") as error:
        check_model_can_be_saved(settings, variables)
    for expected in ("through JSON", "params/empty", "params/complex", "keys of params/0.5", "state/key"):
        assert expected in str(error.value)


def test_unsavable_model_is_rejected_before_training(voc, tmp_path):
    settings = make_tiny_settings(voc).model_copy(update={"model": UnsavableSettings()})
    with pytest.raises(thz_jax.InputError, match="params/pair must be an array or a dict of arrays, got tuple"):
        Trainer(settings, open_dataset(settings.data), RunDirectory(tmp_path))


@pytest.fixture(scope="module")
def nnx_config(tmp_path_factory):
    path = tmp_path_factory.mktemp("plugin") / "nnx_backbone.py"
    path.write_text(NNX_SOURCE)
    return runpy.run_path(str(path))["get_config"]()


@pytest.fixture(scope="module")
def nnx_model(nnx_config, voc, tmp_path_factory):
    overrides = {"data.source": voc, "model.view_scales": "1.0", "train.stored_kernels": "int8", "eval.splits": "val"}
    return thz_jax.fit(nnx_config, tmp_path_factory.mktemp("nnx") / "run", overrides)


def test_documented_nnx_backbone_trains_and_loads(nnx_model):
    network_params = nnx_model.variables["params"]["backbone"]["network"]
    assert sorted(network_params["convs"]) == [0, 1, 2, 3]
    assert network_params["gain"].shape == () and network_params["gain"] != 1
    assert nnx_model.variables["batch_stats"]["backbone"]["network"]["norms"][0]["mean"].any()
    assert nnx_model.extract_features(SCAN)[3].shape == (24, 12, 16)


@pytest.mark.parametrize("file_format", RUNNERS)
def test_nnx_backbone_export_matches_model(nnx_model, tmp_path, file_format):
    check_export_matches_model(nnx_model.path, file_format, SCAN, tmp_path, atol=1e-4)


def test_fine_tuning_loads_nnx_backbone(nnx_config, nnx_model):
    settings = resolve_settings(nnx_config, {"train.init_from": str(nnx_model.path), "data.classes": "x,y"})
    initial_variables = load_initial_weights(settings.model.build(2), settings).variables
    assert flatten_dict(initial_variables).keys() == flatten_dict(nnx_model.variables).keys()
    assert_variables_equal(initial_variables["params"]["backbone"], nnx_model.variables["params"]["backbone"])
