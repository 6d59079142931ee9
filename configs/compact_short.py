"""`compact` on ResNet-18 with a low resolution and a short schedule, for experiments that require many runs."""

from ml_collections import ConfigDict

from thz_jax.config import default_config
from thz_jax.detectors.compact import CompactSettings


def get_config() -> ConfigDict:
    config = default_config(CompactSettings())
    config.model.update(zoom=0.42, class_boxes=True, class_exponent=0.4)
    config.augment.update(crop_size=(152, 114), vertical_flip=0.2, scale=0.2, aspect=0.07, rotate_deg=18.0)
    config.augment.update(gamma=0.4, gain=0.2, blend=0.3)
    config.train.update(batch_size=16, epochs=16, max_steps=700, patience=0, validate_every=16, average_decay=0.99)
    config.train.update(learning_rate=1.6e-3, backbone_rate=0.2, schedule="cosine", warmup_steps=100, weight_decay=0.05)
    config.train.stored_kernels = "float16"
    config.hem.update(mode="add", loops=16, rounds=1, patience=3, regions=0.3)
    config.eval.splits = ("val",)
    return config
