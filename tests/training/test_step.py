import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from thz_jax.detectors.interface import Detector
from thz_jax.structures.batch import Batch, Images, Targets
from thz_jax.training.settings import TrainSettings
from thz_jax.training.step import create_train_state, make_learning_rate_schedule, make_optimizer, make_train_step


class SquaredErrorDetector(Detector):
    """Its loss is the squared distance between its one weight and the image's mean. At 0 the gradient is NaN."""

    def setup(self):
        self.weight = self.param("weight", lambda _: jnp.zeros(()))

    def loss(self, images, targets, train):
        return {"distance": jnp.sqrt((self.weight - images.pixels.mean(axis=(1, 2))) ** 2) ** 2}


class BatchNormDetector(Detector):
    @nn.compact
    def loss(self, images, targets, train):
        return {"mean": nn.BatchNorm(not train, momentum=0.5, name="norm")(images.pixels[:, 0]).mean(axis=1)}


def make_microbatches(pixel_values, microbatch_count):
    """Returns microbatches of 1 × 1 images, one image per value."""
    pixels = np.float32(pixel_values).reshape(microbatch_count, -1, 1, 1)
    return [Batch(Images(microbatch_pixels, None), Targets(None, None)) for microbatch_pixels in pixels]


def run_train_step(pixel_values, microbatch_count=1, **train_fields):
    optimizer = optax.sgd(0.25)
    state = create_train_state({"params": {"weight": np.float32(0)}}, optimizer, ema_decay=0.99)
    settings = TrainSettings(average_decay=0.99, **train_fields)
    detector = SquaredErrorDetector(None, 1)
    train_step = make_train_step(detector, optimizer, settings, seed=0, microbatch_count=microbatch_count)
    return train_step(jax.tree.map(jnp.array, state), make_microbatches(pixel_values, microbatch_count))


@pytest.mark.parametrize("microbatch_count", [1, 2, 4])
def test_gradient_accumulation_matches_single_batch(microbatch_count):
    state, losses = run_train_step([1, 2, 3, 6], microbatch_count)
    assert state.step == 1
    assert losses["distance"] == pytest.approx(12.5)
    assert state.variables["params"]["weight"] == pytest.approx(1.5)
    assert state.inference_variables["params"]["weight"] == pytest.approx(0.9 * 1.5)


def test_longer_average_span_increases_ema_decay():
    state, _ = run_train_step([3], average_span=0.25)
    assert state.inference_variables["params"]["weight"] == pytest.approx(0.75 * 1.5)


def test_non_finite_gradient_makes_loss_nan():
    _, losses = run_train_step([0, 1])
    assert np.isnan(losses["distance"])


def test_cosine_and_constant_schedules_include_warmup():
    cosine = make_learning_rate_schedule(TrainSettings(learning_rate=1, schedule="cosine", warmup_steps=10), 1000)
    np.testing.assert_allclose(cosine(np.array([0, 4, 500, 1000])), [0.1, 0.5, 0.51, 0.02], rtol=1e-5)
    constant = make_learning_rate_schedule(TrainSettings(learning_rate=1), 20)
    np.testing.assert_allclose(constant(np.array([0, 1, 19])), [0.5, 1, 1])


def test_backbone_rate_scales_backbone_updates():
    """The magnitude of Adam's first update equals the learning rate."""
    params = {name: {"kernel": np.zeros((2, 2), np.float32)} for name in ("backbone", "head")}
    optimizer = make_optimizer(TrainSettings(learning_rate=0.5, backbone_rate=0.1, warmup_steps=0), 100)
    updates, _ = jax.jit(optimizer.update)(jax.tree.map(np.ones_like, params), optimizer.init(params), params)
    np.testing.assert_allclose(updates["head"]["kernel"], -0.5, rtol=1e-4)
    np.testing.assert_allclose(updates["backbone"]["kernel"], -0.05, rtol=1e-4)


@pytest.mark.parametrize(("microbatch_count", "expected_mean"), [(1, 0.5 * 6), (2, 0.5 * (0.5 * 4) + 0.5 * 8)])
def test_ema_includes_batch_statistics(microbatch_count, expected_mean):
    """The last step's batch statistics would not match the activations of the EMA weights."""
    detector = BatchNormDetector(None, 1)
    optimizer = optax.sgd(0.25)
    microbatches = make_microbatches([3, 5, 7, 9], microbatch_count)
    variables = detector.init(jax.random.key(0), *microbatches[0], False, method="loss")
    state = create_train_state(variables, optimizer, ema_decay=0.99)
    settings = TrainSettings(average_decay=0.99, average_span=0.25)
    train_step = make_train_step(detector, optimizer, settings, seed=0, microbatch_count=microbatch_count)
    state, _ = train_step(jax.tree.map(jnp.array, state), microbatches)
    assert state.variables["batch_stats"]["norm"]["mean"] == pytest.approx(expected_mean)
    assert state.inference_variables["batch_stats"]["norm"]["mean"] == pytest.approx(0.75 * expected_mean)
