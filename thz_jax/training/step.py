"""The optimizer and the jitted train step, as pure functions."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from thz_jax.detectors.interface import Detector, Losses, Variables, compute_training_losses
from thz_jax.detectors.variables import get_state_collections
from thz_jax.devices.precision import use_matmul_precision
from thz_jax.structures.batch import Batch
from thz_jax.training.settings import TrainSettings

_COSINE_FINAL_FRACTION = 0.02


class TrainState(NamedTuple):
    """The device-side state of a run. The field names are keys in checkpoints."""

    step: Array
    variables: Variables
    optimiser: optax.OptState
    average: Variables
    """The exponential moving average (EMA) of the non-frozen collections. Empty if the EMA is disabled."""

    @property
    def inference_variables(self) -> Variables:
        """`variables`, with the EMA in place of the collections that have one."""
        return {**self.variables, **self.average}


TrainStep = Callable[[TrainState, Sequence[Any]], tuple[TrainState, Losses]]
"""(state, microbatches) -> (new state, the batch mean of each loss term)."""


def make_learning_rate_schedule(settings: TrainSettings, total_steps: int) -> optax.Schedule:
    """Returns the schedule over stage one and all mining rounds. Warm-up takes at most a tenth of `total_steps`."""
    warmup_steps = max(1, min(settings.warmup_steps, total_steps // 10))
    final_fraction = _COSINE_FINAL_FRACTION if settings.schedule == "cosine" else 1.0
    decay = optax.cosine_decay_schedule(1.0, total_steps, alpha=final_fraction)
    return lambda step: settings.learning_rate * jnp.minimum((step + 1) / warmup_steps, decay(step))


def make_optimizer(
    settings: TrainSettings,
    total_steps: int,
    new_class_columns: Mapping[str, Sequence[int]] = {},
    new_class_multiplier: float = 1.0,
) -> optax.GradientTransformation:
    """Returns AdamW with gradient clipping, and learning rate multipliers for the backbone and for new classes.

    Args:
      settings: the `train` group.
      total_steps: the length of the learning rate schedule.
      new_class_columns: indices into the last axis, by parameter path. They do not affect the optimizer's state.
      new_class_multiplier: the learning rate multiplier of `new_class_columns`.
    """

    def scale_new_class_updates(path: jax.tree_util.KeyPath, update: Array) -> Array:
        columns = new_class_columns.get(jax.tree_util.keystr(path, simple=True, separator="/"))
        if not columns:
            return update
        is_new_class = np.isin(range(update.shape[-1]), columns)
        return update * np.where(is_new_class, new_class_multiplier, 1).astype(np.float32)

    return optax.chain(
        optax.clip_by_global_norm(settings.clip_norm),
        optax.adamw(
            make_learning_rate_schedule(settings, total_steps),
            weight_decay=settings.weight_decay,
            mask=lambda params: jax.tree.map(lambda param: param.ndim > 1, params),
        ),
        optax.masked(optax.scale(settings.backbone_rate), lambda params: {name: name == "backbone" for name in params}),
        optax.stateless(lambda updates, _: jax.tree.map_with_path(scale_new_class_updates, updates)),
    )


def create_train_state(variables: Variables, optimizer: optax.GradientTransformation, ema_decay: float) -> TrainState:
    """Returns the state at step 0. It has an EMA only if `ema_decay` is not 0."""
    ema_variables = {name: tree for name, tree in variables.items() if name != "frozen"} if ema_decay else {}
    return TrainState(
        step=jnp.zeros((), jnp.int32),
        variables=variables,
        optimiser=optimizer.init(variables["params"]),
        average=ema_variables,
    )


class GradientAccumulator(NamedTuple):
    """The gradients summed over the microbatches so far, and the batch statistics after the last of them."""

    gradients: Any
    statistics: Variables


def make_train_step(
    detector: Detector,
    optimizer: optax.GradientTransformation,
    settings: TrainSettings,
    seed: int,
    microbatch_count: int = 1,
    augment: Callable[[Any], Batch] = lambda batch: batch,
    teacher: tuple[Detector, Variables] | None = None,
) -> TrainStep:
    """Returns the jitted train step.

    Args:
      detector: the network to train.
      optimizer: from `make_optimizer`.
      settings: provides `average_decay` and `average_span`. The EMA's decay is lower in early steps, so that its mean
        age is at most `average_span` of the steps so far.
      seed: the random key of a microbatch is derived from this seed, the step and the microbatch's index.
      microbatch_count: the number of microbatches over which gradients are accumulated.
      augment: maps a raw microbatch to a `Batch`, on the device.
      teacher: the detector and variables to distill from.

    Returns:
      A `TrainStep` that donates its state argument. Its loss terms are NaN if the gradient is not finite.
    """
    teacher_detector, teacher_variables = teacher or (None, None)

    # The teacher's variables are an argument, so that they are not embedded in the program as constants.
    def accumulate_gradients(
        teacher_variables: Any,
        state: TrainState,
        accumulator: GradientAccumulator | None,
        raw_microbatch: Any,
        microbatch_index: int,
    ) -> tuple[GradientAccumulator, Losses]:
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), state.step), microbatch_index)
        variables = {**state.variables, **(accumulator.statistics if accumulator else {})}
        microbatch = augment(raw_microbatch)

        def compute_loss(params: Any) -> tuple[Array, tuple[Losses, Variables]]:
            teacher_outputs = None
            if teacher_detector is not None:
                teacher_outputs = teacher_detector.apply(teacher_variables, microbatch.images, method="lesson")
            per_image_losses, statistics = compute_training_losses(
                detector, {**variables, "params": params}, microbatch, key, teacher_outputs
            )
            loss_terms = {name: losses.mean() / microbatch_count for name, losses in per_image_losses.items()}
            return optax.tree.sum(loss_terms), (loss_terms, statistics)

        with use_matmul_precision(detector.dtype):
            gradients, (loss_terms, statistics) = jax.grad(compute_loss, has_aux=True)(variables["params"])
        if accumulator:
            gradients = optax.tree.add(gradients, accumulator.gradients)
        return GradientAccumulator(gradients, statistics), loss_terms

    def apply_gradients(
        state: TrainState, accumulator: GradientAccumulator, *microbatch_losses: Losses
    ) -> tuple[TrainState, Losses]:
        params = state.variables["params"]
        updates, optimizer_state = optimizer.update(accumulator.gradients, state.optimiser, params)
        variables = {**state.variables, **accumulator.statistics, "params": optax.apply_updates(params, updates)}
        ema_decay = jnp.minimum(settings.average_decay, (state.step + 1) / (state.step + 1 / settings.average_span))

        def update_ema(value: Array, ema: Array) -> Any:
            is_float = jnp.issubdtype(value.dtype, jnp.floating)  # a plug-in's state may include a counter or a mask
            return optax.incremental_update(value, ema, 1 - ema_decay) if is_float else value

        ema_variables = jax.tree.map(update_ema, {name: variables[name] for name in state.average}, state.average)
        is_finite = jnp.isfinite(optax.tree.norm(accumulator.gradients))
        loss_terms = jax.tree.map(lambda *values: jnp.where(is_finite, sum(values), jnp.nan), *microbatch_losses)
        new_state = TrainState(
            step=state.step + 1, variables=variables, optimiser=optimizer_state, average=ema_variables
        )
        return new_state, loss_terms

    if microbatch_count == 1:

        @partial(jax.jit, donate_argnums=1)
        def train_step(
            teacher_variables: Any, state: TrainState, microbatches: Sequence[Any]
        ) -> tuple[TrainState, Losses]:
            accumulator, loss_terms = accumulate_gradients(teacher_variables, state, None, microbatches[0], 0)
            return apply_gradients(state, accumulator, loss_terms)

        return partial(train_step, teacher_variables)

    jitted_accumulate_gradients = jax.jit(accumulate_gradients, donate_argnums=2)
    jitted_apply_gradients = jax.jit(apply_gradients, donate_argnums=0)

    @jax.jit
    def init_gradient_accumulator(state: TrainState) -> GradientAccumulator:
        statistics = get_state_collections(state.variables)
        return GradientAccumulator(jax.tree.map(lambda param: 0 * param, state.variables["params"]), statistics)

    def train_step_with_accumulation(state: TrainState, microbatches: Sequence[Any]) -> tuple[TrainState, Losses]:
        accumulator = init_gradient_accumulator(state)
        microbatch_losses = []
        # This loop runs on the host: inside `lax.scan`, XLA's CPU convolutions are many times slower.
        for index, microbatch in enumerate(microbatches):
            accumulator, loss_terms = jitted_accumulate_gradients(
                teacher_variables, state, accumulator, microbatch, index
            )
            microbatch_losses.append(loss_terms)
        return jitted_apply_gradients(state, accumulator, *microbatch_losses)

    return train_step_with_accumulation
