"""A small version of the papers' system, trained on synthetic scans. It requires no downloads."""

from ml_collections import ConfigDict

from tfds_thz.synthetic import SYNTHETIC_CLASSES
from thz_jax.config import default_config
from thz_jax.detectors.retinanet import RetinaNetSettings


def get_config() -> ConfigDict:
    config = default_config(RetinaNetSettings())
    config.data.update(source="synthetic", classes=SYNTHETIC_CLASSES)
    config.model.update(pretrained="", norm="batch", depth=10, width=16, min_level=2, max_level=4)
    config.model.update(head_width=32, head_depth=1, anchor_octaves=2)
    config.train.update(epochs=8, validate_every=4, learning_rate=3e-3, schedule="cosine")
    config.hem.update(mode="add", loops=3, rounds=2)
    return config
