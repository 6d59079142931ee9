"""Compares our backbones with timm's, on the same weights and input. Requires the torch extra.

The weights are random, unless --pretrained downloads the ImageNet weights.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import timm
import torch
from safetensors.torch import save_file

from thz_jax.nets.architectures import ARCHITECTURES
from thz_jax.nets.backbone import Stages
from thz_jax.nets.convnext import ConvNeXt
from thz_jax.nets.darknet import Darknet
from thz_jax.nets.pretrained import load_pretrained_weights, port_weights
from thz_jax.nets.resnet import ResNet, has_bottlenecks
from thz_jax.nets.vgg import Vgg, VggHead

RELATIVE_TOLERANCE = 1e-3
BACKBONES: dict[str, nn.Module] = {
    **{
        name: (ResNet if depth else ConvNeXt)(Stages(blocks, width, bottleneck=has_bottlenecks(depth)))
        for name, (_, blocks, width, depth) in ARCHITECTURES.items()
        if width < 128  # the wider ones have the same layers, and need gigabytes of memory
    },
    "darknet53": Darknet(activation="timm"),
    "cspdarknet53": Darknet(cross_stage=True, activation="timm"),
    "vgg16": Vgg(),
    "vgg16_bn": Vgg(batch_norm=True),
}


def create_random_timm_model(name: str) -> torch.nn.Module:
    """Returns a timm model with random normalization and layer-scale parameters.

    timm initializes them to the identity or to about 0, which would hide one that is ported incorrectly.
    """
    model = timm.create_model(name).eval()
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            for tensor_name, low, high in (("weight", 0.4, 0.8), ("bias", -0.2, 0.2), ("running_mean", -0.2, 0.2)):
                getattr(layer, tensor_name).data.uniform_(low, high)
            layer.running_var.uniform_(0.8, 1.2)
        if isinstance(layer, timm.models.convnext.ConvNeXtBlock):
            layer.gamma.data.uniform_(0.4, 0.8)
    return model


def to_nhwc(tensor_nchw: torch.Tensor) -> np.ndarray:
    return tensor_nchw.permute(0, 2, 3, 1).numpy()


def measure_max_error(name: str, pretrained: bool) -> float:
    """Returns the maximum error over all feature maps, each relative to its largest absolute value."""
    reference = timm.create_model(name, pretrained=True).eval() if pretrained else create_random_timm_model(name)
    with tempfile.TemporaryDirectory() as directory:
        weights_path = Path(directory, "weights.safetensors")
        save_file(reference.state_dict(), weights_path)
        weights = load_pretrained_weights(str(weights_path))

    def apply_with_ported_weights(module: nn.Module, inputs: np.ndarray) -> jax.Array:
        variable_shapes = jax.eval_shape(module.init, jax.random.key(0), inputs)
        return jax.jit(module.apply)(port_weights(variable_shapes, weights), inputs)

    # timm's VGG and ConvNeXt drop the last row or column of an odd size, which ours keep, so they get an even width.
    width = 224 if name.startswith(("vgg", "convnext")) else 151
    grey_nhwc = np.random.default_rng(0).normal(size=(1, 224, width, 1)).astype(np.float32)
    rgb_nchw = torch.tensor(grey_nhwc[..., 0]).repeat(1, 3, 1, 1)
    features = apply_with_ported_weights(BACKBONES[name.partition(".")[0]], grey_nhwc)
    if "vgg" in name:
        pooled = reference.features(rgb_nchw)
        head_features = apply_with_ported_weights(VggHead(), to_nhwc(pooled))[:, None, None]
        pairs = [(features, reference.features[:-1](rgb_nchw)), (head_features, reference.pre_logits(pooled))]
    elif "darknet" in name:
        pairs = [(features[level], reference.stages[:level](reference.stem(rgb_nchw))) for level in range(1, 6)]
    else:
        intermediates = reference.forward_intermediates(rgb_nchw, intermediates_only=True)
        pairs = [(features[level], expected) for level, expected in zip(range(2, 6), intermediates[-4:], strict=True)]
    return max(
        float(np.abs(actual - to_nhwc(expected)).max() / expected.abs().max().item()) for actual, expected in pairs
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", default=list(BACKBONES), metavar="NAME", help="timm model names, such as vgg16.tv_in1k"
    )
    parser.add_argument("--pretrained", action="store_true")
    args = parser.parse_args()
    torch.manual_seed(0)
    with torch.no_grad(), jax.default_matmul_precision("highest"):
        errors = {name: measure_max_error(name, args.pretrained) for name in args.names}
    print("maximum relative error: " + ", ".join(f"{name} {error:.1e}" for name, error in errors.items()))
    sys.exit(0 if all(error < RELATIVE_TOLERANCE for error in errors.values()) else 1)


if __name__ == "__main__":
    main()
