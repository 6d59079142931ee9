"""The Flax collections and RNG streams that a detector may use, including one that wraps an NNX module."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict
from jax import Array

WEIGHT_COLLECTIONS = ("params", "frozen")
"""The collections that a forward pass never updates. Every other one is state, like `batch_stats`."""
_FALLBACK_RNG_STREAMS = ("params", "default", "dropout")
"""Linen uses "params" in place of a missing stream, and NNX uses "default", so a stream of any name is available."""


def get_state_collections(variables: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the collections of `variables` that a forward pass in training mode may update."""
    return {name: tree for name, tree in variables.items() if name not in WEIGHT_COLLECTIONS}


def make_rng_streams(key: Array, primary_stream: str) -> dict[str, Array]:
    """Returns the `rngs` of `init` or `apply`: `key` for `primary_stream`, and a derived key for each other stream."""
    streams = {name: jax.random.fold_in(key, index) for index, name in enumerate(_FALLBACK_RNG_STREAMS)}
    return {**streams, primary_stream: key}


def normalize_variables(variables: Mapping[str, Any]) -> dict[str, Any]:
    """Converts the collections that `init` or `apply` returns to the form that is trained and stored.

    Metadata boxes such as `nn.Partitioned` are removed, and floats are cast to float32. Empty collections are dropped,
    as are those that hold only the tuples of `Module.sow`, which are outputs and would grow in every step.
    """

    def cast_to_float32(leaf: Any) -> Any:
        return jnp.asarray(leaf, jnp.float32) if jnp.issubdtype(jax.typeof(leaf).dtype, jnp.floating) else leaf

    return {
        name: jax.tree.map(cast_to_float32, tree)
        for name, tree in nn.unbox(dict(variables)).items()
        if name in WEIGHT_COLLECTIONS or not all(isinstance(leaf, tuple) for leaf in flatten_dict(tree).values())
    }
