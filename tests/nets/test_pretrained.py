import jax
import numpy as np
import pytest
from safetensors.numpy import save_file
from scipy.signal import correlate
from scipy.special import erf

from tfds_thz import InputError
from thz_jax.nets.backbone import Stages
from thz_jax.nets.convnext import ConvNeXt
from thz_jax.nets.pretrained import load_pretrained_weights, port_weights
from thz_jax.nets.resnet import ResNet

# For each convolution: its kernel shape in PyTorch's layout, and the name of the batch norm that follows it.
RESNET_LAYERS = {
    "conv1": ((4, 3, 7, 7), "bn1"),
    "layer1.0.conv1": ((4, 4, 3, 3), "layer1.0.bn1"),
    "layer1.0.conv2": ((4, 4, 3, 3), "layer1.0.bn2"),
    "layer2.0.conv1": ((8, 4, 3, 3), "layer2.0.bn1"),
    "layer2.0.conv2": ((8, 8, 3, 3), "layer2.0.bn2"),
    "layer2.0.downsample.0": ((8, 4, 1, 1), "layer2.0.downsample.1"),
}


def make_resnet_state_dict():
    rng = np.random.default_rng(0)
    state_dict = {}
    for conv_name, (kernel_shape, norm_name) in RESNET_LAYERS.items():
        state_dict[f"{conv_name}.weight"] = rng.normal(0, 0.2, kernel_shape)
        for tensor_name in ("weight", "bias", "running_mean", "running_var"):
            state_dict[f"{norm_name}.{tensor_name}"] = rng.uniform(0.5, 1, kernel_shape[0])
    return state_dict


def reference_resnet(state_dict, x):
    """Computes PyTorch's forward pass on one image `x` [C, H, W]."""

    def apply_conv_norm(x, conv_name, stride=1):
        kernel_shape, norm_name = RESNET_LAYERS[conv_name]
        padding = kernel_shape[-1] // 2
        padded = np.pad(x, ((0, 0), (padding, padding), (padding, padding)))
        kernels = state_dict[f"{conv_name}.weight"]
        y = np.stack([correlate(padded, kernel, "valid")[0, ::stride, ::stride] for kernel in kernels], axis=-1)
        y = (y - state_dict[f"{norm_name}.running_mean"]) / np.sqrt(state_dict[f"{norm_name}.running_var"] + 1e-5)
        return np.moveaxis(y * state_dict[f"{norm_name}.weight"] + state_dict[f"{norm_name}.bias"], -1, 0)

    def relu(x):
        return x.clip(0)

    x = np.pad(relu(apply_conv_norm(x, "conv1", stride=2)), ((0, 0), (1, 1), (1, 1)))
    x = np.lib.stride_tricks.sliding_window_view(x, (3, 3), axis=(1, 2))[:, ::2, ::2].max(axis=(-1, -2))
    x = relu(x + apply_conv_norm(relu(apply_conv_norm(x, "layer1.0.conv1")), "layer1.0.conv2"))
    y = apply_conv_norm(relu(apply_conv_norm(x, "layer2.0.conv1", stride=2)), "layer2.0.conv2")
    return relu(y + apply_conv_norm(x, "layer2.0.downsample.0", stride=2))


@pytest.mark.parametrize(("norm", "frozen_stages"), [("frozen", 0), ("batch", 2)])
def test_ported_resnet_matches_reference(tmp_path, norm, frozen_stages):
    state_dict = make_resnet_state_dict()
    weights_path = tmp_path / "weights.safetensors"
    save_file(state_dict, weights_path)
    images = np.random.default_rng(1).normal(size=(1, 32, 27, 1)).astype(np.float32)
    backbone = ResNet(Stages(blocks=(1, 1), width=4, norm=norm, frozen=frozen_stages))
    shapes = jax.eval_shape(backbone.init, jax.random.key(0), images)
    variables = port_weights(shapes, load_pretrained_weights(str(weights_path)))

    expected = np.moveaxis(reference_resnet(state_dict, images[..., 0].repeat(3, axis=0)), 0, -1)
    np.testing.assert_allclose(jax.jit(backbone.apply)(variables, images)[3][0], expected, atol=1e-4)
    assert ("conv1" in variables["params"]) == (frozen_stages == 0)


def make_convnext_state_dict(rng):
    state_dict = {}
    weight_shapes = {
        "stem.0": (4, 3, 4, 4),
        "stem.1": (4,),
        "stages.1.downsample.0": (4,),
        "stages.1.downsample.1": (8, 4, 2, 2),
    }
    for block_name, channels in (("stages.0.blocks.0", 4), ("stages.1.blocks.0", 8)):
        weight_shapes[f"{block_name}.conv_dw"] = (channels, 1, 7, 7)
        weight_shapes[f"{block_name}.norm"] = (channels,)
        weight_shapes[f"{block_name}.mlp.fc1"] = (4 * channels, channels)
        weight_shapes[f"{block_name}.mlp.fc2"] = (channels, 4 * channels)
        state_dict[f"{block_name}.gamma"] = rng.normal(size=channels)
    for name, shape in weight_shapes.items():
        state_dict[f"{name}.weight"] = rng.normal(0, 0.4, shape)
        state_dict[f"{name}.bias"] = rng.normal(0, 0.4, shape[0])
    return state_dict


def reference_convnext(state_dict, x):
    """Computes PyTorch's forward pass on one image `x` [H, W, C]."""

    def embed_patches(x, name, patch_size):
        channels_first = np.moveaxis(x, -1, 0)
        kernels = state_dict[f"{name}.weight"]
        channels = [correlate(channels_first, kernel, "valid")[0, ::patch_size, ::patch_size] for kernel in kernels]
        return np.stack(channels, axis=-1) + state_dict[f"{name}.bias"]

    def apply_layer_norm(x, name):
        x = (x - x.mean(axis=-1, keepdims=True)) / np.sqrt(x.var(axis=-1, keepdims=True) + 1e-6)
        return x * state_dict[f"{name}.weight"] + state_dict[f"{name}.bias"]

    def apply_linear(x, name):
        return x @ state_dict[f"{name}.weight"].T + state_dict[f"{name}.bias"]

    def apply_block(x, name):
        kernels = state_dict[f"{name}.conv_dw.weight"]
        channels = [correlate(x[..., index], kernel[0], "same") for index, kernel in enumerate(kernels)]
        y = apply_layer_norm(np.stack(channels, axis=-1) + state_dict[f"{name}.conv_dw.bias"], f"{name}.norm")
        y = apply_linear(y, f"{name}.mlp.fc1")
        y = apply_linear(y * (1 + erf(y / np.sqrt(2))) / 2, f"{name}.mlp.fc2")
        return x + state_dict[f"{name}.gamma"] * y

    x = apply_layer_norm(embed_patches(x, "stem.0", patch_size=4), "stem.1")
    x = apply_block(x, "stages.0.blocks.0")
    x = embed_patches(apply_layer_norm(x, "stages.1.downsample.0"), "stages.1.downsample.1", patch_size=2)
    return apply_block(x, "stages.1.blocks.0")


@pytest.mark.parametrize("frozen_stages", [0, 2])
def test_ported_convnext_matches_reference(frozen_stages):
    rng = np.random.default_rng(0)
    state_dict = make_convnext_state_dict(rng)
    images = rng.normal(size=(1, 32, 23, 1)).astype(np.float32)
    backbone = ConvNeXt(Stages(blocks=(1, 1), width=4, frozen=frozen_stages))
    variables = port_weights(jax.eval_shape(backbone.init, jax.random.key(0), images), state_dict)

    padded_rgb = np.pad(images[0], ((0, 0), (0, 1), (0, 0))).repeat(3, axis=-1)
    expected = reference_convnext(state_dict, padded_rgb)
    np.testing.assert_allclose(jax.jit(backbone.apply)(variables, images)[3][0], expected, atol=1e-4)
    assert ("stages.0.blocks.0" in variables["params"]) == (frozen_stages == 0)


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        (Stages(blocks=(2,), width=4), r"tensor layer1\.1\.\S+ is missing"),
        (Stages(blocks=(1,), width=8), r"has shape \(4,\), expected \(8,\)"),
    ],
)
def test_port_weights_rejects_mismatched_architecture(stages, message):
    shapes = jax.eval_shape(ResNet(stages).init, jax.random.key(0), np.zeros((1, 8, 8, 1)))
    with pytest.raises(InputError, match=message):
        port_weights(shapes, make_resnet_state_dict())


@pytest.mark.parametrize(
    ("source", "message"), [("nobody/nothing", "cannot download"), ("a/b.safetensors", "does not exist")]
)
def test_missing_weights_raise_input_error(source, message):
    """`conftest.py` sets HF_HUB_OFFLINE, so the download fails without a network request."""
    with pytest.raises(InputError, match=message):
        load_pretrained_weights(source)
