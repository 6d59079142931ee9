"""Data augmentation: pure JAX functions that run on the device inside the train step."""

from thz_jax.data.transforms.interface import Example, Transform

__all__ = ["Example", "Transform"]
