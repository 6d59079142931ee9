"""The hyperparameters of timm's standard ResNets and ConvNeXts, so that a weights name is enough to build one.

The lookup is by name and not by tensor shapes, because some variants have the same shapes but a different forward pass.
"""

from typing import NamedTuple

from tfds_thz.errors import InputError
from thz_jax.nets.backbone import Stages
from thz_jax.nets.resnet import BLOCKS_BY_DEPTH, has_bottlenecks


class Architecture(NamedTuple):
    """A standard backbone.

    Attributes:
      kind: "resnet" or "convnext".
      blocks: Number of blocks in each of the four stages.
      width: Channel count of the first stage.
      depth: Depth of a ResNet, and 0 for a ConvNeXt.
    """

    kind: str
    blocks: tuple[int, ...]
    width: int
    depth: int = 0

    def matches_backbone(self, kind: str, stages: Stages) -> bool:
        """Returns True if a backbone of this `kind` and `stages` is this architecture, or a prefix of its stages."""
        if kind == "resnet" and stages.bottleneck != has_bottlenecks(self.depth):
            return False
        return kind == self.kind and stages.width == self.width and stages.blocks == self.blocks[: len(stages.blocks)]


_CONVNEXT_BLOCKS_AND_WIDTH = {
    "atto": ((2, 2, 6, 2), 40),
    "femto": ((2, 2, 6, 2), 48),
    "pico": ((2, 2, 6, 2), 64),
    "nano": ((2, 2, 8, 2), 80),
    "tiny": ((3, 3, 9, 3), 96),
    "tiny_hnf": ((3, 3, 9, 3), 96),
    "small": ((3, 3, 27, 3), 96),
    "base": ((3, 3, 27, 3), 128),
    "large": ((3, 3, 27, 3), 192),
    "large_mlp": ((3, 3, 27, 3), 192),
    "xlarge": ((3, 3, 27, 3), 256),
    "xxlarge": ((3, 4, 30, 3), 384),
}
ARCHITECTURES = {
    **{
        f"resnet{depth}": Architecture(kind="resnet", blocks=blocks, width=64, depth=depth)
        for depth, blocks in BLOCKS_BY_DEPTH.items()
        if depth > 10
    },
    **{
        f"convnext_{variant}": Architecture(kind="convnext", blocks=blocks, width=width)
        for variant, (blocks, width) in _CONVNEXT_BLOCKS_AND_WIDTH.items()
    },
}
"""The architectures by timm model name."""


def find_architecture(pretrained: str, backbone_kind: str) -> Architecture | None:
    """Looks up the architecture of pretrained weights by their name.

    Args:
      pretrained: The value of `model.pretrained`, such as "timm/resnet50.tv_in1k".
      backbone_kind: The value of `model.backbone.kind`.

    Returns:
      The architecture, or None for a local file, a publisher other than timm, or a plug-in backbone.

    Raises:
      InputError: If `pretrained` is a timm model that no bundled backbone implements.
    """
    publisher, _, model_name = pretrained.partition("/")
    if publisher != "timm" or model_name.endswith(".safetensors") or backbone_kind not in ("resnet", "convnext"):
        return None
    architecture = ARCHITECTURES.get(model_name.partition(".")[0])
    if architecture is None:
        raise InputError(
            f"model.pretrained={pretrained} is not a bundled backbone: expected one of {', '.join(ARCHITECTURES)}. "
            "For another architecture, subclass thz_jax.nets.backbone.Backbone with timm's layer names, and set "
            'model.backbone.kind to its kind. See "A backbone" in docs/extending.md.'
        )
    return architecture
