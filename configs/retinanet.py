"""The dataset paper's RetinaNet: ResNet-50, P3–P7 and focal loss, trained on full scans with early stopping on val."""

from ml_collections import ConfigDict

from thz_jax.config import default_config
from thz_jax.detectors.retinanet import RetinaNetSettings


def get_config() -> ConfigDict:
    config = default_config(RetinaNetSettings())
    # A lazy reference, so that overriding model.depth also selects the matching pretrained weights.
    config.model.pretrained = "timm/resnet" + config.model.get_ref("depth").to_str() + ".tv_in1k"
    config.model.update(input_gamma=0.6, min_score=0.01)
    config.augment.update(scale=0.12, aspect=0.07, rotate_deg=8.0)
    config.augment.update(gamma=0.4, gain=0.2, blend=0.15, shade=0.3, sharpen=0.7)
    # The learning rate is constant, because the number of steps is not known in advance. The EMA replaces its decay.
    config.train.update(batch_size=16, epochs=100, patience=10, average_decay=0.998)
    config.train.update(learning_rate=1e-4, weight_decay=0.05)
    return config
