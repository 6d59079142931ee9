"""Trains the damage network on simulated damage, and writes WORKDIR/damage_network.safetensors.

The same command resumes an interrupted run. The defaults are those of the shipped weights.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from damage_simulation import CropSampler
from flax import serialization

from tfds_thz.errors import InputError
from tfds_thz.files.atomic import write_atomic
from thz_jax.cli import arguments
from thz_jax.cli.runtime import set_up_process
from thz_jax.data.dataset import open_dataset
from thz_jax.data.settings import DataSettings
from thz_jax.quality.damage_network import (
    CONV_LAYERS,
    PATCH_CHANNELS,
    SHIPPED_WEIGHTS_PATH,
    DamageNetwork,
    Parameters,
    apply_network,
    encode_patches,
)

# A batch holds damaged crops, then valid crops at random anchors, then valid crops at hard anchors.
DAMAGED_COUNT = 28
RANDOM_VALID_COUNT = 24
HARD_VALID_COUNT = 12
VALID_LOSS_WEIGHT = 3.0
HARD_ANCHOR_CAPACITY = 8192
HARD_ANCHORS_PER_STEP = 3

MUON_LEARNING_RATE = 0.008
ADAM_LEARNING_RATE = 0.003
WEIGHT_DECAY = 0.02
WHITENING_EPSILON = 0.005

SAVE_INTERVAL_STEPS = 1500
REFERENCE_SCAN_COUNT = 48


class TrainState(NamedTuple):
    """The content of a checkpoint. A batch is a function of the seed, `step` and `hard_anchors`.

    Attributes:
      step: the number of completed steps.
      parameters: the network's parameters, with the stem's kernel in whitened coordinates.
      optimizer_state: the state of `build_optimizer`.
      hard_anchors: [HARD_ANCHOR_CAPACITY, 3], a ring buffer of the valid crops that scored highest in their batch.
    """

    step: int
    parameters: Parameters
    optimizer_state: optax.OptState
    hard_anchors: np.ndarray


def init_parameters(rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Returns He-initialized kernels, smaller in the residual layers and the head, and zero biases."""
    parameters: dict[str, np.ndarray] = {}
    in_channels = PATCH_CHANNELS
    for layer in CONV_LAYERS:
        fan_in = layer.kernel_size**2 * in_channels
        stddev = np.sqrt((0.5 if layer.is_residual else 2) / fan_in)
        parameters[f"{layer.name}.kernel"] = rng.normal(0, stddev, (fan_in, layer.out_channels))
        parameters[f"{layer.name}.bias"] = np.zeros(layer.out_channels)
        in_channels = layer.out_channels
    parameters["head.kernel"] = rng.normal(0, 0.1, in_channels)
    parameters["head.bias"] = np.array([-4.0])
    return {name: array.astype(np.float32) for name, array in parameters.items()}


def compute_whitening_matrix(crops: np.ndarray) -> np.ndarray:
    """Returns the ZCA matrix of the stem's patches in `crops` [B, H, W].

    Damage shows mostly in high frequencies, which have little variance and would otherwise be learned slowly.
    """
    patches = np.asarray(encode_patches(crops), float).reshape(-1, PATCH_CHANNELS)
    eigenvalues, eigenvectors = np.linalg.eigh(patches.T @ patches / len(patches))
    return (eigenvectors / np.sqrt(eigenvalues + WHITENING_EPSILON) @ eigenvectors.T).astype(np.float32)


def fold_whitening(parameters: Parameters, whitening: np.ndarray) -> Parameters:
    """Returns the parameters for `apply_network`, whose stem takes unwhitened patches."""
    return {**parameters, "stem.kernel": whitening @ parameters["stem.kernel"]}


def build_optimizer(step_count: int) -> optax.GradientTransformation:
    """Returns Muon for the kernels and Adam for the vectors, with a short warmup and a linear decay to zero."""

    def build_schedule(peak: float) -> optax.Schedule:
        return lambda step: peak * jnp.minimum((step + 1) / 100, 1 - step / step_count)

    return optax.contrib.muon(
        build_schedule(MUON_LEARNING_RATE),
        weight_decay=WEIGHT_DECAY,
        adam_learning_rate=build_schedule(ADAM_LEARNING_RATE),
    )


def compute_loss(parameters: Parameters, crops: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the weighted cross-entropy of `crops` [B, H, W], and the logits [B] of the crops.

    A crop's logit is the `logsumexp` of its cells, so one cell suffices to flag it, as for a whole scan.
    """
    logits = jax.nn.logsumexp(apply_network(parameters, crops), axis=(1, 2))
    damaged_loss = jax.nn.softplus(-logits[:DAMAGED_COUNT]).mean()
    valid_loss = jax.nn.softplus(logits[DAMAGED_COUNT:]).mean()
    return damaged_loss + VALID_LOSS_WEIGHT * valid_loss, logits


def sample_batch(
    sampler: CropSampler, hard_anchors: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Returns uint8 crops [B, H, W], and the anchors of the valid ones."""
    valid_anchors = np.concatenate(
        [sampler.sample_anchors(RANDOM_VALID_COUNT, rng), rng.choice(hard_anchors, HARD_VALID_COUNT)]
    )
    return sampler.sample_crops(DAMAGED_COUNT, valid_anchors, rng), valid_anchors


def build_train_step(
    sampler: CropSampler, optimizer: optax.GradientTransformation, whitening: np.ndarray, seed: int
) -> Callable[[TrainState], tuple[TrainState, float]]:
    """Returns a function from a state to the next state and the loss."""

    @jax.jit
    def update_parameters(
        parameters: Parameters, optimizer_state: optax.OptState, crops: jax.Array
    ) -> tuple[Parameters, optax.OptState, jax.Array, jax.Array]:
        (loss, logits), gradients = jax.value_and_grad(
            lambda whitened: compute_loss(fold_whitening(whitened, whitening), crops), has_aux=True
        )(parameters)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state, parameters)
        return optax.apply_updates(parameters, updates), optimizer_state, loss, logits

    def run_train_step(state: TrainState) -> tuple[TrainState, float]:
        crops, valid_anchors = sample_batch(sampler, state.hard_anchors, np.random.default_rng([seed, state.step + 1]))
        parameters, optimizer_state, loss, logits = update_parameters(state.parameters, state.optimizer_state, crops)
        if not np.isfinite(loss):
            raise InputError(f"the loss is {loss} at step {state.step}")
        hardest_indices = np.argsort(np.asarray(logits)[DAMAGED_COUNT:])[-HARD_ANCHORS_PER_STEP:]
        slots = (state.step * HARD_ANCHORS_PER_STEP + np.arange(HARD_ANCHORS_PER_STEP)) % HARD_ANCHOR_CAPACITY
        hard_anchors = state.hard_anchors.copy()
        hard_anchors[slots] = valid_anchors[hardest_indices]
        return TrainState(state.step + 1, parameters, optimizer_state, hard_anchors), float(loss)

    return run_train_step


def build_network(parameters: Parameters, reference_scans: Sequence[np.ndarray]) -> DamageNetwork:
    """Returns the network whose reference score is the median on `reference_scans`."""
    network = DamageNetwork(parameters, reference_score=0)
    median_score = np.median([network.compute_score(pixels, pixels.shape) for pixels in reference_scans])
    return DamageNetwork(parameters, reference_score=round(float(median_score), 2))


def train_network(scans: Sequence[tuple[np.ndarray, np.ndarray]], workdir: Path, step_count: int, seed: int) -> None:
    """Trains on `scans`, pairs of pixels [H, W] and boxes [N, 4], and saves a checkpoint and weights in `workdir`."""
    rng = np.random.default_rng([seed, 0])
    sampler = CropSampler(scans, rng)
    reference_scans = [scans[index][0] for index in rng.permutation(len(scans))[:REFERENCE_SCAN_COUNT].tolist()]
    hard_anchors = sampler.sample_anchors(HARD_ANCHOR_CAPACITY, rng)
    whitening = compute_whitening_matrix(sample_batch(sampler, hard_anchors, rng)[0])
    optimizer = build_optimizer(step_count)
    parameters = init_parameters(rng)
    state = TrainState(0, parameters, optimizer.init(parameters), hard_anchors)

    # The name keeps a run from resuming with another schedule, or with anchors into other scans.
    checkpoint_path = workdir / f"checkpoint_{len(scans)}_scans_{step_count}_steps_seed_{seed}.msgpack"
    if checkpoint_path.exists():
        state = serialization.from_bytes(state, checkpoint_path.read_bytes())
        print(f"Resuming from step {state.step}.", flush=True)

    run_train_step = build_train_step(sampler, optimizer, whitening, seed)
    losses = []
    while state.step < step_count:
        state, loss = run_train_step(state)
        losses.append(loss)
        if state.step % SAVE_INTERVAL_STEPS == 0 or state.step == step_count:
            network = build_network(fold_whitening(jax.device_get(state.parameters), whitening), reference_scans)
            write_atomic(workdir / SHIPPED_WEIGHTS_PATH.name, network.serialize())
            write_atomic(checkpoint_path, serialization.to_bytes(state))
            print(
                f"step {state.step}: loss {np.mean(losses):.3f}, median valid score {network.reference_score}, "
                f"CPU time {time.process_time():.0f} s",
                flush=True,
            )
            losses.clear()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", default="", metavar="DIR", help="the dataset (default: the public dataset)")
    parser.add_argument("--workdir", type=Path, required=True, metavar="DIR", help="for the checkpoint and the weights")
    parser.add_argument("--without", nargs="*", default=["F4", "M6"], metavar="PERSON", help="subjects to hold out")
    parser.add_argument("--steps", type=int, default=17000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    set_up_process()
    dataset = open_dataset(DataSettings(source=args.source))
    records = [record for record in dataset.get_split("train") if record.name.subject not in args.without]
    if not records:
        raise InputError(f"--without={args.without} leaves no training scans")
    scans = [(dataset.reader.read_pixels(record), record.boxes_xyxy) for record in records]
    train_network(scans, args.workdir, args.steps, args.seed)


if __name__ == "__main__":
    arguments.run_command(main)
