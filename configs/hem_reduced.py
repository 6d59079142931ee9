"""`hem` for a CPU: the same protocol on full scans, with the smallest ConvNeXt, narrow heads and a low resolution."""

from ml_collections import ConfigDict

from thz_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("hem")
    config.data.input_size = (377, 144)
    config.model.backbone.kind = "convnext"
    config.model.update(pretrained="timm/convnext_atto.d2_in1k", blocks=(2, 2, 6, 2), width=40, frozen_stages=2)
    # No object is large enough for P6 or P7, and few have a width greater than their height.
    config.model.update(max_level=5, head_width=32, head_depth=2)
    config.model.update(anchor_scale=3.5, anchor_octaves=2, anchor_ratios=(1.0, 2.0))
    config.train.update(batch_size=8, epochs=40, patience=5, learning_rate=1e-3, backbone_rate=0.3)
    config.hem.rounds = 1
    config.eval.splits = ("val",)
    return config
