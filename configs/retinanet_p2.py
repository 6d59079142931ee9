"""The dataset paper's best model: RetinaNet with a P2 level."""

from ml_collections import ConfigDict

from thz_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("retinanet")
    config.model.min_level = 2
    return config
