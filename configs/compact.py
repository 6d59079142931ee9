"""An anchor-free detector on ConvNeXt-T, trained on crops with mining of hard regions. It can be trained on a CPU."""

from ml_collections import ConfigDict

from thz_jax.config import default_config
from thz_jax.detectors.compact import CompactSettings
from thz_jax.nets.convnext import ConvNeXtSettings


def get_config() -> ConfigDict:
    config = default_config(CompactSettings(backbone=ConvNeXtSettings()))
    config.model.update(pretrained="timm/convnext_tiny.in12k_ft_in1k", blocks=(3, 3, 9), width=96, skip_rate=0.1)
    config.model.update(head_width=128, input_gamma=0.6, class_boxes=True, view_scales=(1.0,))
    config.augment.update(crop_size=(160, 160), balance=0.5, scale=0.12, aspect=0.07, rotate_deg=8.0)
    config.augment.update(gamma=0.4, gain=0.2, blend=0.3, graft=0.3, shade=0.3, sharpen=0.5)
    config.train.update(batch_size=32, epochs=9, patience=0, validate_every=9, average_decay=0.9995, average_span=0.33)
    config.train.update(learning_rate=1.2e-3, backbone_rate=0.1, schedule="cosine", warmup_steps=100, weight_decay=0.05)
    config.train.update(keep="last", stored_kernels="float16")
    config.hem.update(mode="add", loops=8, rounds=2, patience=2, regions=0.35)
    config.eval.splits = ("val",)
    return config
