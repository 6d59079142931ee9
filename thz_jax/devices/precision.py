"""The compute precision of a network. Parameters and losses are always float32.

With `bfloat16`, an accelerator stores the activations in that dtype. A CPU stores them in float32 and rounds only the
matmul operands of wide layers, because its bfloat16 instructions cover only matmuls.
"""

from contextlib import AbstractContextManager
from typing import Any, Literal

import jax
import jax.numpy as jnp
from numpy._core._multiarray_umath import __cpu_features__

Precision = Literal["auto", "float32", "bfloat16"]


def resolve_precision(precision: Precision) -> Literal["float32", "bfloat16"]:
    """Resolves "auto" to bfloat16 where that is faster: on an accelerator, or on a CPU with AVX512-BF16.

    On a CPU, "auto" is float32 if `jax_default_matmul_precision` requests full precision.
    """
    if precision != "auto":
        return precision
    if jax.default_backend() != "cpu":
        return "bfloat16"
    is_full_precision_requested = jax.config.values["jax_default_matmul_precision"] in ("highest", "float32")
    return "bfloat16" if __cpu_features__.get("AVX512BF16") and not is_full_precision_requested else "float32"


def use_matmul_precision(dtype: Any) -> AbstractContextManager[Any]:
    """Returns a context in which traced matmuls have full precision if `dtype` is float32, and the default otherwise.

    By default, accelerators round float32 operands to TF32 or bfloat16.
    """
    return jax.default_matmul_precision("highest" if dtype == jnp.float32 else None)
