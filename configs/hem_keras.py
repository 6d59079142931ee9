"""`hem` with the defaults of keras-retinanet, up to the differences in docs/papers.md. It uses a single device."""

from ml_collections import ConfigDict

from thz_jax.config import load_config
from thz_jax.data.augment_settings import AugmentSettings


def get_config() -> ConfigDict:
    config = load_config("hem")
    config.data.input_size = (1333, 507)
    config.augment.update(AugmentSettings(flip=0.5).model_dump())
    config.model.update(input_gamma=1.0, force_best_anchor=False, ignore_outside_anchors=True, min_score=0.05)
    config.train.update(batch_size=1, learning_rate=1e-5, clip_norm=0.001)
    config.train.update(warmup_steps=0, weight_decay=0.0, average_decay=0.0)
    return config
