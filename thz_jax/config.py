"""Loads ml_collections config files and converts them to validated `Settings`."""

import ast
import copy
import difflib
import os
import runpy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict
from pydantic import ValidationError

from tfds_thz.errors import InputError
from tfds_thz.files.remote import as_path, ensure_local_file
from thz_jax.data.transforms import Transform
from thz_jax.detectors.interface import DetectorSettings
from thz_jax.nets.architectures import ARCHITECTURES, find_architecture
from thz_jax.structures.schema import format_validation_error
from thz_jax.training.ranking import LossRanking, Ranking
from thz_jax.training.settings import Settings, read_settings

# A wheel contains the configs inside the package; a source checkout has them next to it.
_PACKAGED_CONFIG_DIR = Path(__file__).parent / "configs"
CONFIG_DIR = _PACKAGED_CONFIG_DIR if _PACKAGED_CONFIG_DIR.is_dir() else Path(__file__).parents[1] / "configs"


class _StoredConfig(ConfigDict):
    """A config read from a run's `config.json`. Its architecture is explicit, and is not inferred from the weights."""


def default_config(
    model: DetectorSettings, *, transforms: Sequence[Transform] = (), ranking: Ranking | None = None
) -> ConfigDict:
    """Returns a config for `model` with all other fields at their defaults.

    Args:
      model: the detector's settings, such as `RetinaNetSettings()`.
      transforms: custom augmentations, applied to each training image after the built-in ones of `augment`.
      ranking: the criterion by which hard example mining ranks scans. The default is the loss.

    Returns:
      A locked `ConfigDict`: assigning to an unknown field raises an error.

    Example:
      >>> config = default_config(RetinaNetSettings())
      >>> config.train.epochs = 20
    """
    fields = {"model": model, "augment": {"transforms": transforms}, "hem": {"ranking": ranking or LossRanking()}}
    values = Settings.model_validate(fields).model_dump()
    config = ConfigDict(values)
    config.data = ConfigDict(values["data"], type_safe=False)  # `source` is a path or a list; `Settings` checks types
    return config.lock()


def load_config(name_or_path: str) -> ConfigDict:
    """Loads a config.

    Args:
      name_or_path: the name of a bundled config, a Python file that defines `get_config()`, or a run's `config.json`.

    Raises:
      InputError: if the config does not exist or its code raises an exception.

    Example:
      >>> config = load_config("compact")
      >>> config.train.epochs = 20
    """
    bundled_paths = {path.stem: path for path in sorted(CONFIG_DIR.glob("*.py"))}
    path = as_path(name_or_path)
    if not path.exists() or path.is_dir():
        name = name_or_path.removesuffix(".py")
        if name not in bundled_paths:
            raise InputError(
                f"config {name_or_path} not found; pass a config file or one of: {', '.join(bundled_paths)}"
            )
        path = bundled_paths[name]
    try:
        if path.suffix == ".json":
            return _StoredConfig(read_settings(path).model_dump()).lock()
        with ensure_local_file(path) as local_path:
            return runpy.run_path(str(local_path))["get_config"]()
    except InputError:
        raise
    except Exception as error:  # user code can raise any exception
        raise InputError(f"the config {path} failed to load: {type(error).__name__}: {error}") from None


def resolve_settings(config: ConfigDict, overrides: Mapping[str, Any] | None = None) -> Settings:
    """Applies `overrides` to a copy of `config` and validates the result.

    Args:
      config: from `load_config` or `default_config`.
      overrides: values by dotted field name, such as `{"hem.ratio": 0.2}`. Strings are parsed as on the command line.

    Raises:
      InputError: if a field is unknown or a value is invalid.
    """
    overrides = overrides or {}
    settings = _apply_overrides(config, overrides)
    architecture_fields = _infer_architecture_fields(config, settings.model)
    if not architecture_fields:
        return settings
    # Pin `pretrained`, which may be a field reference that depends on `depth`.
    architecture_fields["pretrained"] = settings.model.pretrained
    inferred_overrides = {f"model.{field}": value for field, value in architecture_fields.items()}
    return _apply_overrides(config, {**inferred_overrides, **overrides})


def _infer_architecture_fields(config: ConfigDict, model: DetectorSettings) -> dict[str, Any]:
    """Returns the backbone fields that `model.pretrained` implies, if `config` has those of different weights."""
    is_pretrained_overridden = model.pretrained.partition(".")[0] != config.model.pretrained.partition(".")[0]
    stages = model.backbone_stages
    if stages is None or (isinstance(config, _StoredConfig) and not is_pretrained_overridden):
        return {}
    backbone_kind = model.model_dump()["backbone"]["kind"]
    architecture = find_architecture(model.pretrained, backbone_kind)
    if architecture is None or architecture.matches_backbone(backbone_kind, stages):
        return {}
    # A config file that only changes `pretrained` still has the standard size of the previous weights. A non-standard
    # size was chosen by the user, and is kept.
    has_custom_weights = model.pretrained != type(model).model_fields["pretrained"].default
    has_standard_size = any(other.matches_backbone(backbone_kind, stages) for other in ARCHITECTURES.values())
    if is_pretrained_overridden or (has_custom_weights and has_standard_size):
        return model.get_architecture_overrides(architecture)
    return {}


def _apply_overrides(config: ConfigDict, overrides: Mapping[str, Any]) -> Settings:
    current_values = flatten_dict(config.to_dict(), sep=".")
    config = copy.deepcopy(config)
    # `augment.transforms` is a sequence of dicts, whose fields are addressed by the transform's kind.
    transform_by_field = {}
    for transform in config.augment.transforms:
        for name in transform:
            field = f"augment.transforms.{transform['kind']}.{name}"
            transform_by_field[field] = transform
            current_values[field] = transform[name]

    for field, raw_value in overrides.items():
        if field not in current_values:
            close_matches = difflib.get_close_matches(field, current_values, n=1)
            suggestion = f"; did you mean {close_matches[0]}?" if close_matches else ""
            raise InputError(f"the config has no field {field}{suggestion}")
        value = _parse_override(field, raw_value, current_values[field])
        with config.ignore_type():
            if field in transform_by_field:
                transform_by_field[field][field.rpartition(".")[2]] = value
            else:
                config.update_from_flattened_dict({field: value})
    try:
        return Settings.model_validate(config.to_dict())
    except ValidationError as error:
        raise InputError("the config is invalid:" + format_validation_error(error)) from None


def _parse_override(field: str, raw_value: Any, current_value: Any) -> Any:
    """Parses a string according to the type of the field's `current_value`. Paths become strings."""
    if isinstance(raw_value, os.PathLike):
        return os.fspath(raw_value)
    if not isinstance(raw_value, str) or field == "data.source":  # `list_source_paths` splits a source
        return raw_value
    if isinstance(current_value, tuple | list):
        items = (item.strip().strip("'\"") for item in raw_value.strip().strip("()[]").split(","))
        return tuple(item for item in items if item)
    if isinstance(current_value, str | bool):
        return raw_value
    try:
        # Convert here and not in pydantic, so that field references that depend on this field see a number.
        return ast.literal_eval(raw_value)
    except (ValueError, SyntaxError):
        raise InputError(f"{field} must be a number, got {raw_value!r}") from None
