"""The papers' Faster R-CNN on VGG16, with online hard example mining (OHEM)."""

from ml_collections import ConfigDict

from thz_jax.config import default_config
from thz_jax.detectors.faster_rcnn import FasterRcnnSettings


def get_config() -> ConfigDict:
    config = default_config(FasterRcnnSettings())
    config.train.update(batch_size=16, epochs=100, patience=10, average_decay=0.998, learning_rate=1e-4)
    return config
