"""The papers' network, trained on crops with a fixed schedule and one round of mining.

It trains in minutes on a GPU, but is not the paper's method: most crops are sampled on objects, regardless of how
hard a clean scan is.
"""

from ml_collections import ConfigDict

from thz_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("hem")
    config.augment.update(crop_size=(256, 224), balance=0.5)
    config.train.update(batch_size=64, epochs=32, patience=0, validate_every=20, learning_rate=3e-4, schedule="cosine")
    config.hem.rounds = 1
    return config
