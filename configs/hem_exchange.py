"""The mining paper's HEM_E: the hardest 10% of the scans replace the easiest 10%."""

from ml_collections import ConfigDict

from thz_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("hem")
    config.hem.mode = "exchange"
    return config
