"""ResNet-10 to ResNet-152. Layer names match timm's, so its weights load by name."""

from typing import Literal

import flax.linen as nn
from jax import Array

from thz_jax.nets.backbone import Backbone, BackboneSettings, Stages
from thz_jax.nets.layers import Conv, NormKind, apply_norm, drop_path, is_fast_path_enabled, max_pool

ResNetDepth = Literal[10, 18, 26, 34, 50, 101, 152]
BLOCKS_BY_DEPTH = {
    10: (1, 1, 1, 1),
    18: (2, 2, 2, 2),
    26: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}


def has_bottlenecks(depth: int) -> bool:
    """Returns True if the ResNet of this `depth` has bottleneck blocks, and False if it has basic blocks."""
    return depth == 26 or depth >= 50


class ResNetSettings(BackboneSettings):
    """Selects the ResNet backbone."""

    kind: Literal["resnet"] = "resnet"

    def build(self, stages: Stages) -> Backbone:
        return ResNet(stages)


class ResNetBlock(nn.Module):
    """A basic block with `width` output channels, or a bottleneck block with `4 * width`."""

    width: int
    stride: int
    bottleneck: bool
    norm_kind: NormKind
    frozen: bool
    drop_path_rate: float = 0.0

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        # (features, kernel size, stride) of each convolution
        if self.bottleneck:
            layer_specs = [(self.width, 1, 1), (self.width, 3, self.stride), (4 * self.width, 1, 1)]
        else:
            layer_specs = [(self.width, 3, self.stride), (self.width, 3, 1)]
        y = x
        for number, (features, kernel_size, stride) in enumerate(layer_specs, start=1):
            y = Conv(features, kernel=kernel_size, stride=stride, frozen=self.frozen, name=f"conv{number}")(y)
            y = apply_norm(y, self.norm_kind, train, name=f"bn{number}")
            if number < len(layer_specs):
                y = nn.relu(y)
        if self.stride > 1 or x.shape[-1] != y.shape[-1]:
            x = Conv(y.shape[-1], kernel=1, stride=self.stride, frozen=self.frozen, name="downsample.0")(x)
            x = apply_norm(x, self.norm_kind, train, name="downsample.1")
        return nn.relu(x + drop_path(y, self.drop_path_rate, train))


class ResNet(Backbone):
    """The ResNet backbone. `BLOCKS_BY_DEPTH` and `has_bottlenecks` give the `stages` of the standard depths."""

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> dict[int, Array]:
        stages = self.stages
        stem_frozen = stages.frozen > 0
        x = Conv(stages.width, kernel=7, stride=2, frozen=stem_frozen, name="conv1")(x)
        x = apply_norm(x, "frozen" if stem_frozen else stages.norm, train, name="bn1")
        # ReLU and max pooling commute, so ReLU runs on the smaller feature map.
        x = nn.relu(max_pool(x, optimized=is_fast_path_enabled(self, "convolutions")))
        feature_maps = {}
        for stage_index, num_blocks in enumerate(stages.blocks):
            frozen = stage_index + 1 < stages.frozen
            for block_index in range(num_blocks):
                block = ResNetBlock(
                    width=stages.width * 2**stage_index,
                    stride=2 if stage_index > 0 and block_index == 0 else 1,
                    bottleneck=stages.bottleneck,
                    norm_kind="frozen" if frozen else stages.norm,
                    frozen=frozen,
                    drop_path_rate=stages.get_drop_path_rate(stage_index, block_index),
                    name=f"layer{stage_index + 1}.{block_index}",
                )
                x = block(x, train)
            feature_maps[stage_index + 2] = x
        return feature_maps

    @nn.nowrap
    def first_point_px(self, level: int) -> float:
        """Returns the center of the first pixel, on which every strided layer centers its first output."""
        return 0.5
