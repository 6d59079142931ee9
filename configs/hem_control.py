"""The control experiment for `hem`: rounds with the same number of steps, without mining."""

from ml_collections import ConfigDict

from thz_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("hem")
    config.hem.mode = "control"
    return config
