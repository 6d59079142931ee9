"""A member of the shipped ensemble: `compact` on ResNet-18 at a lower resolution, distilled from `compact`.

Train `compact` into runs/compact first, or set `train.teacher` to another model, or to "" to disable distillation.
"""

from ml_collections import ConfigDict

from thz_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("compact")
    config.model.backbone.kind = "resnet"
    config.model.update(pretrained="timm/resnet18.tv_in1k", blocks=(2, 2, 2), width=64, skip_rate=0.0)
    config.model.update(head_width=96, zoom=0.65)
    config.augment.update(vertical_flip=0.1, scale=0.2, rotate_deg=14.0)
    config.train.update(teacher="runs/compact", batch_size=64, epochs=70, validate_every=70)
    config.train.update(learning_rate=2e-3, backbone_rate=0.5)
    config.hem.update(loops=60, rounds=2)
    return config
