from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from thz_jax.nets.layers import max_pool
from thz_jax.ops.conv import add_pointwise_residual, conv2d, depthwise_conv2d, map_batches


def make_random_arrays(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def compute_output_and_gradients(function, *inputs):
    """Returns the output, followed by the gradient of each input for a fixed random cotangent."""

    @jax.jit
    def run_forward_and_backward(*inputs):
        output, vjp = jax.vjp(function, *inputs)
        cotangent = np.random.default_rng(1).normal(size=output.shape).astype(np.float32)
        return output, *vjp(cotangent)

    return run_forward_and_backward(*inputs)


def assert_optimized_matches_reference(operator, inputs):
    actual_arrays = compute_output_and_gradients(operator, *inputs)
    expected_arrays = compute_output_and_gradients(partial(operator, optimized=False), *inputs)
    for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
        np.testing.assert_allclose(actual, expected, atol=3e-5 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("shape_bhw", "kernel_size", "stride", "padded"),
    [
        ((2, 13, 11), 3, 1, True),
        ((1, 16, 20), 3, 1, True),
        ((5, 10, 10), 3, 1, False),
        ((2, 7, 8), 3, 2, True),
        ((2, 7, 8), 1, 2, True),
        ((1, 3, 2), 1, 1, True),
        ((1, 3, 5), 1, 1, True),
    ],
)
def test_optimized_conv2d_matches_reference(shape_bhw, kernel_size, stride, padded):
    inputs = make_random_arrays((*shape_bhw, 32), (kernel_size, kernel_size, 32, 40))
    convolve = partial(conv2d, stride=stride, padded=padded)
    if jax.default_backend() == "cpu":
        assert "conv_general" not in str(jax.make_jaxpr(convolve)(*inputs))
    assert "conv_general" in str(jax.make_jaxpr(partial(convolve, optimized=False))(*inputs))
    assert_optimized_matches_reference(convolve, inputs)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="bfloat16_matmul applies only to a CPU")
@pytest.mark.parametrize(
    ("kernel_size", "stride", "padded", "features"),
    [(3, 1, True, 40), (3, 1, False, 40), (3, 2, True, 40), (1, 1, True, 48)],
)
def test_bfloat16_matmul_rounds_only_operands(kernel_size, stride, padded, features):
    inputs = make_random_arrays((2, 7, 9, 32), (kernel_size, kernel_size, 32, features))
    bfloat16_conv = partial(conv2d, stride=stride, padded=padded, bfloat16_matmul=True)
    reference_conv = partial(conv2d, stride=stride, padded=padded, optimized=False)
    actual_arrays = compute_output_and_gradients(bfloat16_conv, *inputs)

    rounded_inputs = [x.astype(jnp.bfloat16).astype(np.float32) for x in inputs]
    expected_output = jax.jit(reference_conv)(*rounded_inputs)
    np.testing.assert_allclose(actual_arrays[0], expected_output, atol=3e-6 * np.abs(expected_output).max())

    for actual, exact in zip(actual_arrays, compute_output_and_gradients(reference_conv, *inputs), strict=True):
        assert actual.dtype == np.float32
        assert np.linalg.norm(actual - exact) < 0.003 * np.linalg.norm(exact)


def test_bfloat16_matmul_compiles_between_transposes():
    @jax.jit
    def convolve_transposed(x, kernel):
        return conv2d(x.T.reshape(1, 6, 10, 32), kernel, bfloat16_matmul=True).reshape(60, 40).T

    actual = convolve_transposed(np.ones((32, 60), np.float32), np.ones((1, 1, 32, 40), np.float32))
    np.testing.assert_array_equal(actual, np.full((40, 60), 32))


@pytest.mark.parametrize(
    ("input_shape", "kernel_shape"),
    [((1, 9, 9, 64), (1, 1, 64, 16)), ((1, 110, 42, 256), (3, 3, 256, 256))],
    ids=["narrow", "winograd"],
)
def test_narrow_layers_and_winograd_use_float32(input_shape, kernel_shape):
    inputs = [jax.ShapeDtypeStruct(shape, np.float32) for shape in (input_shape, kernel_shape)]
    assert "bf16" not in str(jax.make_jaxpr(partial(conv2d, bfloat16_matmul=True))(*inputs))


@pytest.mark.parametrize("shape", [(2, 11, 23, 5), (1, 3, 2, 4)])
def test_optimized_depthwise_conv2d_matches_reference(shape):
    assert_optimized_matches_reference(depthwise_conv2d, make_random_arrays(shape, (7, 7, 1, shape[-1])))


@pytest.mark.parametrize("max_channels", [1, 2**16, 2**18])
def test_tiled_residual_updates_every_position_once(max_channels):
    shortcut, branch_input = make_random_arrays((2, 7, 5, 3), (2, 7, 5, 3))

    def reverse_channels(x):
        return x[..., ::-1]

    @jax.jit
    def add_residual(shortcut, branch_input):
        return add_pointwise_residual(shortcut, reverse_channels, branch_input, max_channels=max_channels)

    np.testing.assert_array_equal(add_residual(shortcut, branch_input), shortcut + reverse_channels(branch_input))


@pytest.mark.parametrize("shape", [(2, 6, 7, 3), (1, 5, 4, 2)])
@pytest.mark.parametrize("optimized", [True, False])
def test_max_pool_matches_flax(shape, optimized):
    def apply_reference(x):
        return nn.max_pool(nn.relu(x), window_shape=(3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))

    inputs = make_random_arrays(shape)
    actual_arrays = compute_output_and_gradients(lambda x: nn.relu(max_pool(x, optimized=optimized)), *inputs)
    for actual, expected in zip(actual_arrays, compute_output_and_gradients(apply_reference, *inputs), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("optimized", [True, False])
@pytest.mark.parametrize("num_batches", [1, 3])
def test_map_batches_returns_outputs_in_order(optimized, num_batches):
    batches = make_random_arrays(*[(2, 5)] * num_batches)
    outputs = map_batches(lambda x: {"sums": x.sum(axis=1), "doubled": 2 * x}, batches, optimized=optimized)
    for batch, output in zip(batches, outputs, strict=True):
        np.testing.assert_allclose(output["sums"], batch.sum(axis=1), atol=1e-6)
        np.testing.assert_array_equal(output["doubled"], 2 * batch)
