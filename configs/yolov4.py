"""The papers' YOLOv4, on a CSPDarknet-53 pretrained on ImageNet."""

from ml_collections import ConfigDict

from thz_jax.config import load_config
from thz_jax.detectors.yolo import V4_ANCHORS


def get_config() -> ConfigDict:
    config = load_config("yolov3")
    config.model.update(kind="yolov4", activation="mish", anchors=V4_ANCHORS, pretrained="timm/cspdarknet53.ra_in1k")
    config.augment.mosaic = 0.5
    return config
