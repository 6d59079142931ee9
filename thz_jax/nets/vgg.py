"""VGG16, split into the backbone and the RoI head of Faster R-CNN. Layer names match timm's."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from thz_jax.nets.layers import Conv, Layer, apply_norm
from thz_jax.ops.conv import linear

# The input size and the width of the pretrained fully connected layers.
ROI_OUTPUT_SIZE = 7
PRETRAINED_HEAD_WIDTH = 4096


def _max_pool_2x2(x: Array) -> Array:
    """Applies 2 × 2 max pooling to non-negative `x` [B, H, W, C], keeping an odd last row or column (ceil mode)."""
    x = jnp.pad(x, ((0, 0), (0, x.shape[1] % 2), (0, x.shape[2] % 2), (0, 0)))
    return x.reshape(len(x), x.shape[1] // 2, 2, x.shape[2] // 2, 2, -1).max(axis=(2, 4))


class Vgg(nn.Module):
    """The convolutional layers: [B, H, W, C] → the last feature map, at stride 16.

    Attributes:
      blocks: Number of convolutions in each stage.
      width: Channel count of the first stage.
      batch_norm: Whether batch norm follows each convolution, as in timm's `vgg16_bn`.
      frozen_stages: Number of leading stages that are frozen.
    """

    blocks: tuple[int, ...] = (2, 2, 3, 3, 3)
    width: int = 64
    batch_norm: bool = False
    frozen_stages: int = 0

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        layer_index = 0  # in PyTorch's `nn.Sequential`, which also counts activations and pooling layers
        for stage_index, num_convs in enumerate(self.blocks):
            frozen = stage_index < self.frozen_stages
            channels = self.width * min(2**stage_index, 8)
            if stage_index > 0:
                x = _max_pool_2x2(x)
                layer_index += 1
            for _ in range(num_convs):
                x = Conv(channels, bias=0.0, frozen=frozen, name=f"features.{layer_index}")(x)
                layer_index += 1
                if self.batch_norm:
                    x = apply_norm(x, "frozen" if frozen else "batch", train, name=f"features.{layer_index}")
                    layer_index += 1
                x = nn.relu(x)
                layer_index += 1
        return x


class _FullyConnected(Layer):
    """[N, H, W, C] → [N, 1, 1, features]. The kernel is that of an H × W convolution, as timm stores it."""

    features: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.get_weight("kernel", nn.initializers.he_normal(), (*x.shape[1:], self.features), x.dtype)
        y = linear(
            x.reshape(len(x), 1, 1, -1),
            kernel.reshape(-1, self.features),
            optimized=self.optimized,
            bfloat16_matmul=self.bfloat16_matmul,
        )
        return y + self.get_weight("bias", nn.initializers.zeros, (self.features,), x.dtype)


class VggHead(nn.Module):
    """The two fully connected layers: pooled RoI features [N, 7, 7, C] → [N, width].

    Attributes:
      width: Output size of both layers.
      dropout_rate: Dropout rate after each layer.
    """

    width: int = PRETRAINED_HEAD_WIDTH
    dropout_rate: float = 0.5

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        for name in ("pre_logits.fc1", "pre_logits.fc2"):
            x = nn.relu(_FullyConnected(self.width, name=name)(x))
            x = nn.Dropout(self.dropout_rate, deterministic=not train, rng_collection="sampling")(x)
        return x[:, 0, 0]
