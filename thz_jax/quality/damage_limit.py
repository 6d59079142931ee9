"""A model's limit on the damage network's score. Worker processes unpickle it, so this module does not import JAX."""

from typing import NamedTuple

from thz_jax.structures.batch import Array
from thz_jax.structures.schema import Schema

NETWORK_VERSION = 2
"""Identifies the architecture and the shipped weights. A stored threshold is valid only for its own version."""


class DamagePeak(NamedTuple):
    """The strongest response of the damage network to one image.

    Attributes:
      score: the highest logit.
      position_xy: [2] where it occurs, in the pixels of the network's input.
    """

    score: Array
    position_xy: Array


class DamageLimit(Schema):
    """A model's limit on the score of the damage network.

    Attributes:
      network_version: the `NETWORK_VERSION` of the weights that `threshold` was fitted for.
      threshold: the highest valid score, or None if the network does not suit the model's scanner.
    """

    network_version: int
    threshold: float | None
