"""The bundled detectors. Importing this package registers their kinds and those of the bundled backbones."""

from thz_jax.detectors import compact, ensemble, faster_rcnn, relabelled, retinanet, yolo
from thz_jax.detectors.interface import ModelSettings
from thz_jax.nets import convnext, resnet

__all__ = [
    "ModelSettings",
    "compact",
    "convnext",
    "ensemble",
    "faster_rcnn",
    "relabelled",
    "resnet",
    "retinanet",
    "yolo",
]
