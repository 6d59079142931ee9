"""Hard example mining (HEM) as in Algorithm 1 of the mining paper, variant HEM_A.

After training has converged, each round adds the hardest 10% of the scans to the training set.
"""

from ml_collections import ConfigDict

from thz_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("retinanet_p2")
    config.hem.update(mode="add", ratio=0.1, loops=20, rounds=5, patience=1)
    return config
