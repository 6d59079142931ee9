"""A member of the shipped ensemble: `compact` on less than half the pixels, with different augmentations."""

from ml_collections import ConfigDict

from thz_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("compact")
    config.model.zoom = 0.65
    config.augment.update(faulty_lines=0.05, graft=0.0)
    config.hem.sample = 0.5
    return config
