"""The model behind `--fast`: `compact` on ConvNeXt-Atto at a lower resolution, distilled from the shipped ensemble."""

from ml_collections import ConfigDict

from thz_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("compact")
    config.model.update(pretrained="timm/convnext_atto.d2_in1k", blocks=(2, 2, 6), width=40, skip_rate=0.0)
    config.model.update(head_width=96, zoom=0.75)
    config.augment.update(vertical_flip=0.1, scale=0.2, rotate_deg=14.0, faulty_lines=0.05)
    config.train.update(teacher="shipped", epochs=14, validate_every=14, learning_rate=1.6e-3, backbone_rate=0.2)
    config.hem.update(loops=13, sample=0.5)
    return config
