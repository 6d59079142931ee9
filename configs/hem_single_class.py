"""The mining paper's single-class experiment: HEM_A with all classes merged into one."""

from ml_collections import ConfigDict

from thz_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("hem")
    config.data.single_class = True
    return config
