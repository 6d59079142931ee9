"""The plug-in interface for the backbones of RetinaNet and `compact`."""

from typing import Annotated, NamedTuple

import flax.linen as nn
from jax import Array
from pydantic import BeforeValidator, SerializeAsAny

from thz_jax.nets.layers import NormKind
from thz_jax.structures.plugins import Plugin


class Stages(NamedTuple):
    """The backbone hyperparameters from a detector's config.

    Attributes:
      blocks: Number of blocks in each stage, starting at stride 4. Fewer than four entries truncate the network.
      width: Channel count of the first stage.
      norm: "batch" for batch norm, or "frozen" for batch norm with fixed statistics, scale and bias.
      frozen: Number of frozen stages: 1 freezes the stem, 2 also the first stage, and so on.
      skip_rate: Stochastic depth rate of the last block.
      bottleneck: Whether a ResNet has bottleneck blocks.
    """

    blocks: tuple[int, ...]
    width: int
    norm: NormKind = "frozen"
    frozen: int = 0
    skip_rate: float = 0.0
    bottleneck: bool = False

    def get_drop_path_rate(self, stage_index: int, block_index: int) -> float:
        """Returns the stochastic depth rate of a block. It increases linearly from 0 to `skip_rate` with depth."""
        return self.skip_rate * (sum(self.blocks[:stage_index]) + block_index) / max(1, sum(self.blocks) - 1)


class Backbone(nn.Module):
    """Base class of backbones. Layers that have timm's names receive the weights of `model.pretrained`.

    Attributes:
      stages: The hyperparameters from the detector's config.
    """

    stages: Stages

    def __call__(self, x: Array, train: bool = False) -> dict[int, Array]:
        """Computes the feature maps.

        Args:
          x: [B, H, W, 1] normalized images.
          train: Whether to run in training mode.

        Returns:
          The feature map [B, ceil(H / 2^level), ceil(W / 2^level), C] of each stage, keyed by level from 2 on.
        """
        raise NotImplementedError

    @nn.nowrap
    def first_point_px(self, level: int) -> float:
        """Returns the image coordinate, on both axes, of the receptive field center of a feature map's first position.

        Args:
          level: Level of the feature map, whose stride is 2^level.
        """
        return 2**level / 2


class BackboneSettings(Plugin):
    """Base class of backbone configs. Defining a subclass with a new `kind` registers it."""

    family = "backbone"

    def build(self, stages: Stages) -> Backbone:
        """Returns the backbone module with the hyperparameters `stages`."""
        raise NotImplementedError


AnyBackboneSettings = Annotated[SerializeAsAny[BackboneSettings], BeforeValidator(BackboneSettings.resolve_kind)]
"""The type of a field that holds the settings of any registered backbone."""
