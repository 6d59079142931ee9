"""Loads ImageNet weights in timm's format, from the Hugging Face hub or a safetensors file."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from tfds_thz.errors import InputError

_TORCH_NAME_BY_FLAX_NAME = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
_WEIGHT_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin")
_REPOSITORY_ID_PATTERN = r"\w[\w.-]*/[\w.-]+"


def load_pretrained_weights(source: str) -> dict[str, np.ndarray]:
    """Loads a PyTorch state dict, downloading it if necessary.

    Args:
      source: Path of a safetensors file, or a Hugging Face repository ID such as "timm/resnet50.tv_in1k".

    Returns:
      The tensors by name, in PyTorch's layout.

    Raises:
      InputError: If the file does not exist, cannot be downloaded, or is not in the safetensors format.
    """
    path = Path(source).expanduser()
    if not path.is_file():
        if path.suffix in _WEIGHT_FILE_SUFFIXES or not re.fullmatch(_REPOSITORY_ID_PATTERN, source):
            raise InputError(
                f"model.pretrained={source} does not exist. "
                "Expected a safetensors file or a Hugging Face repository ID such as timm/resnet50.tv_in1k."
            )
        path = _download_weights(source)
    try:
        return safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is not a safetensors file: {error}") from None


def _download_weights(repository_id: str) -> Path:
    from huggingface_hub import hf_hub_download  # slow to import, and not required for prediction

    try:
        return Path(hf_hub_download(repository_id, "model.safetensors"))
    except Exception as error:  # the client raises many exception types, and all of them are fatal
        raise InputError(
            f"cannot download {repository_id} from the Hugging Face hub ({type(error).__name__}). "
            'Set model.pretrained to a safetensors file, or to "" with model.norm=batch to train from scratch.'
        ) from None


def port_weights(
    variables: Mapping[str, Any], weights: Mapping[str, np.ndarray], prefix: tuple[str, ...] = ()
) -> dict[str, Any]:
    """Replaces every variable of a submodule with the PyTorch tensor of the same name.

    Args:
      variables: Flax variables by collection. Only the shapes of the replaced leaves are read.
      weights: PyTorch state dict.
      prefix: Path of the submodule, such as `("backbone",)`. By default, all variables are replaced.

    Returns:
      A copy of `variables` with the converted float32 tensors.

    Raises:
      InputError: If a tensor is missing or has a different shape.
    """
    flat_variables = flatten_dict(variables)
    for key, variable in flat_variables.items():
        _collection, *module_path, leaf_name = key
        if tuple(module_path[: len(prefix)]) != prefix:
            continue
        torch_name = ".".join(
            map(str, [*module_path[len(prefix) :], _TORCH_NAME_BY_FLAX_NAME.get(leaf_name, leaf_name)])
        )
        if torch_name not in weights:
            raise InputError(f"model.pretrained does not match the backbone: tensor {torch_name} is missing")
        tensor = _convert_tensor(weights[torch_name], variable.shape)
        if tensor.shape != variable.shape:
            raise InputError(
                f"model.pretrained does not match the backbone: tensor {torch_name} has shape {tensor.shape}, "
                f"expected {variable.shape}"
            )
        flat_variables[key] = tensor
    return unflatten_dict(flat_variables)


def _convert_tensor(tensor: np.ndarray, flax_shape: tuple[int, ...]) -> np.ndarray:
    """Converts a PyTorch tensor to float32, and a kernel from OIHW to HWIO."""
    tensor = tensor.astype(np.float32)
    if tensor.ndim == 2:  # a linear layer, which is a 1 × 1 convolution here
        tensor = tensor[..., None, None]
    if tensor.ndim == 4:
        tensor = tensor.transpose(2, 3, 1, 0)
        if tensor.shape[2] == 3 and flax_shape[2] == 1:  # equivalent to repeating the grayscale input in R, G and B
            tensor = tensor.sum(axis=2, keepdims=True)
    return tensor
