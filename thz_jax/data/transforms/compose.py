"""Applies the configured augmentations to a batch on the device."""

from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp

from thz_jax.data.augment_settings import AugmentSettings
from thz_jax.data.transforms.geometric import apply_mosaic
from thz_jax.data.transforms.interface import Example
from thz_jax.structures.batch import Array, Batch, Images


class RawBatch(NamedTuple):
    """A batch as the host loads it, before augmentation."""

    examples: Example
    """Each array has the leading axes [B, T], where T is 4 with mosaic and 1 otherwise. Pixels are uint8."""
    seeds: Array
    """[B, 2] uint32: a PRNG key for each image, so that its augmentation does not depend on the sharding."""


def augment_batch(settings: AugmentSettings, raw_batch: RawBatch) -> Batch:
    """Returns the augmented batch: uint8 images [B, H, W] and targets with T × M rows. `settings` must be static."""

    def apply_transforms(example: Example, key: Array) -> Example:
        example = jax.tree.map(lambda array: array.astype(jnp.float32) if array.dtype == jnp.uint8 else array, example)
        for index, transform in enumerate(settings.build_transforms()):
            example = transform(example, jax.random.fold_in(key, index))
        return example

    def augment_image(tiles: Example, seed: Array) -> Batch:
        keys = jax.random.split(jax.random.wrap_key_data(seed, impl="threefry2x32"), len(tiles.pixels) + 1)
        tiles = jax.vmap(apply_transforms)(tiles, keys[1:])
        if settings.mosaic:
            example = apply_mosaic(tiles, settings.mosaic, keys[0])
        else:
            example = jax.tree.map(itemgetter(0), tiles)
        pixels = jnp.round(example.pixels).clip(0, 255).astype(jnp.uint8)
        return Batch(Images(pixels, example.to_scan), example.targets)

    batch = jax.vmap(augment_image)(raw_batch.examples, raw_batch.seeds)
    # Without the barrier, XLA would fuse the resampling into each of its consumers and recompute it.
    return jax.lax.optimization_barrier(batch)
