"""Top-k selection and non-maximum suppression (NMS), with fixed-size outputs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from thz_jax.ops.boxes import iou

_GROUP_SIZE = 16


def top_k(values: Array, k: int) -> tuple[Array, Array]:
    """Selects the `k` largest values of each row, like `jax.lax.top_k`.

    On an accelerator `jax.lax.top_k` sorts the entire row. This function splits a long row into groups and searches
    only the `k` groups with the largest maxima, which contain the `k` largest values.

    Args:
      values: [B, N].
      k: Number of values to select, at most N.

    Returns:
      The values [B, k] in descending order, and their indices [B, k].
    """
    batch_size, length = values.shape
    if length <= 4 * _GROUP_SIZE * k:
        top_values, top_indices = jax.lax.top_k(values, k)
        return top_values, top_indices
    padded = jnp.pad(values, ((0, 0), (0, -length % _GROUP_SIZE)), constant_values=-jnp.inf)
    groups = padded.reshape(batch_size, -1, _GROUP_SIZE)
    _, group_indices = top_k(groups.max(axis=-1), k)
    candidates = jnp.take_along_axis(groups, group_indices[..., None], axis=1).reshape(batch_size, -1)
    top_values, candidate_indices = jax.lax.top_k(candidates, k)
    group_starts = jnp.take_along_axis(group_indices, candidate_indices // _GROUP_SIZE, axis=1) * _GROUP_SIZE
    return top_values, group_starts + candidate_indices % _GROUP_SIZE


class _NmsState(NamedTuple):
    num_kept: Array  # scalar
    remaining_scores: Array  # [N], 0 once a box is kept or suppressed
    kept_indices: Array  # [max_outputs]
    kept_scores: Array  # [max_outputs]


def nms(boxes_xyxy: Array, scores: Array, groups: Array, iou_threshold: float, max_outputs: int) -> tuple[Array, Array]:
    """Performs greedy non-maximum suppression on the boxes of one image.

    Args:
      boxes_xyxy: [N, 4], in any order.
      scores: [N]. A box with a score <= 0 is padding. A NaN score propagates to the output.
      groups: [N] integers, such as class labels. A box suppresses only boxes of its own group.
      iou_threshold: A kept box suppresses the boxes whose IoU with it exceeds this.
      max_outputs: Length of the outputs.

    Returns:
      The indices [max_outputs] and scores [max_outputs] of the kept boxes, by descending score. Padding has score 0.
    """
    box_indices = jnp.arange(len(scores))
    output_indices = jnp.arange(max_outputs)

    def should_continue(state: _NmsState) -> Array:
        # Unlike `> 0`, the negated comparison is True for NaN, which must propagate to the output.
        return (state.num_kept < max_outputs) & ~(state.remaining_scores.max() <= 0)

    def keep_best_box(state: _NmsState) -> _NmsState:
        best_index = jnp.argmax(state.remaining_scores)
        is_next_output = output_indices == state.num_kept
        # Selects by mask, because indexing inside a vmapped loop does not convert to ONNX.
        is_best = box_indices == best_index
        best_xyxy = jnp.where(is_best[:, None], boxes_xyxy, 0).sum(axis=0)
        best_group = jnp.where(is_best, groups, 0).sum()
        suppressed = (iou(best_xyxy[None], boxes_xyxy) > iou_threshold) & (groups == best_group)
        return _NmsState(
            num_kept=state.num_kept + 1,
            remaining_scores=jnp.where(suppressed | is_best, 0.0, state.remaining_scores),
            kept_indices=jnp.where(is_next_output, best_index, state.kept_indices),
            kept_scores=jnp.where(is_next_output, state.remaining_scores.max(), state.kept_scores),
        )

    initial_state = _NmsState(
        num_kept=jnp.int32(0),
        remaining_scores=jnp.maximum(scores, 0),
        kept_indices=jnp.zeros(max_outputs, jnp.int32),
        kept_scores=jnp.zeros(max_outputs),
    )
    final_state = jax.lax.while_loop(should_continue, keep_best_box, initial_state)
    return final_state.kept_indices, final_state.kept_scores
