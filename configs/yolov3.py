"""The papers' YOLOv3, on a Darknet-53 pretrained on ImageNet."""

from ml_collections import ConfigDict

from thz_jax.config import default_config
from thz_jax.detectors.yolo import YoloSettings


def get_config() -> ConfigDict:
    config = default_config(YoloSettings(pretrained="timm/darknet53.c2ns_in1k"))
    config.augment.update(scale=0.2, aspect=0.1, gain=0.4)
    config.train.update(batch_size=16, epochs=100, patience=10, average_decay=0.998)
    config.train.update(learning_rate=1e-3, backbone_rate=0.1, weight_decay=0.05)
    return config
