"""Loads the initial weights of a run, and the architecture that they require."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from tfds_thz.classes import normalize_name
from tfds_thz.errors import InputError
from thz_jax.data.settings import SINGLE_CLASS
from thz_jax.detectors.interface import Detector, DetectorSettings, Variables, init_variables
from thz_jax.nets.pretrained import load_pretrained_weights, port_weights
from thz_jax.training.monitor import get_primary_logger
from thz_jax.training.settings import Settings
from thz_jax.training.starting_model import read_trainable_network

logger = get_primary_logger(__name__)


class InitialWeights(NamedTuple):
    """A run's initial variables. The other fields are empty unless it fine-tunes `train.init_from`."""

    variables: Variables
    seen_scans: tuple[str, ...] = ()
    """Fingerprints of the source model's training scans."""
    known_classes: tuple[str, ...] = ()
    """The run's classes that the source model was trained on."""
    new_outputs: dict[str, list[int]] = {}  # noqa: RUF012 (never mutated)
    """The untrained output columns of the other classes, by parameter path."""


def inherit_model_settings(source_model: DetectorSettings, settings: Settings) -> Settings:
    """Returns `settings` with the fields of `source_model` that the weights of `train.init_from` depend on."""
    backbone_fields = {"backbone", "blocks"}
    config_backbone = settings.model.model_dump(include=backbone_fields)
    source_backbone = source_model.model_dump(include=backbone_fields)
    if source_model.kind == settings.model.kind and source_backbone != config_backbone:
        logger.info(
            f"train.init_from={settings.train.init_from} has a different backbone than the config, "
            "so its model.* fields replace the config's."
        )
        settings = settings.model_copy(update={"model": source_model})
    return settings.with_overrides(model={"input_gamma": source_model.input_gamma})


def load_initial_weights(detector: Detector, settings: Settings) -> InitialWeights:
    """Returns the weights of `train.init_from` if set, otherwise random ones with the `model.pretrained` backbone."""
    if settings.train.init_from:
        return _load_fine_tuning_weights(detector, settings)
    pretrained_weights = load_pretrained_weights(settings.model.pretrained) if settings.model.pretrained else None
    variables = _init_random_variables(detector, settings.seed)
    if pretrained_weights is not None:
        for module_name in settings.model.pretrained_modules:
            variables = port_weights(variables, pretrained_weights, (module_name,))
    return InitialWeights(variables)


def _init_random_variables(detector: Detector, seed: int) -> Variables:
    # The default PRNG (threefry) takes several times as long to compile, once per parameter shape.
    return jax.jit(init_variables, static_argnums=0)(detector, jax.random.key(seed, impl="rbg"))


def _get_variable_shapes(detector: Detector) -> dict[tuple[str, ...], Any]:
    return flatten_dict(jax.eval_shape(lambda: init_variables(detector, jax.random.key(0))))


def _get_class_dependent_keys(model: DetectorSettings) -> set[tuple[str, ...]]:
    """Returns the keys of the variables whose shape depends on the number of classes."""
    one_class_shapes = _get_variable_shapes(model.build(1))
    two_class_shapes = _get_variable_shapes(model.build(2))
    return {key for key in one_class_shapes if one_class_shapes[key].shape != two_class_shapes[key].shape}


def _load_fine_tuning_weights(detector: Detector, settings: Settings) -> InitialWeights:
    """Loads `train.init_from` and adapts its output layers to the run's classes."""
    model: DetectorSettings = detector.settings
    source_card, source_variables = read_trainable_network(settings.train.init_from)
    source_classes = SINGLE_CLASS if source_card.single_class else source_card.classes
    target_classes = settings.data.detected_classes
    source_columns = source_card.model.class_columns(len(source_classes))
    target_columns = model.class_columns(len(target_classes))
    source_names = {normalize_name(name) for name in source_classes}
    known_classes = tuple(name for name in target_classes if normalize_name(name) in source_names)
    new_labels = [label for label, name in enumerate(target_classes) if name not in known_classes]

    # A key is (collection, *layer path, parameter name). The two models may freeze different layers, so variables are
    # matched without their collection.
    source_arrays = {key[1:]: array for key, array in flatten_dict(source_variables).items()}
    class_dependent_keys = set() if source_classes == target_classes else _get_class_dependent_keys(model)
    reinitialized_keys = {key for key in class_dependent_keys if "/".join(map(str, key[1:-1])) not in target_columns}
    # Random initialization takes seconds to compile, so it runs only if a layer needs it.
    if reinitialized_keys:
        flat_variables = flatten_dict(_init_random_variables(detector, settings.seed))
    else:
        flat_variables = _get_variable_shapes(detector)

    new_outputs = {}
    for key in flat_variables:
        layer_path = "/".join(map(str, key[1:-1]))
        parameter_path = "/".join(map(str, key[1:]))
        expected_shape = flat_variables[key].shape
        if key in reinitialized_keys:
            new_outputs[parameter_path] = list(range(expected_shape[-1]))
            continue
        array = source_arrays.get(key[1:])
        if key in class_dependent_keys and array is not None and layer_path in source_columns:
            array = remap_class_columns(
                array, source_columns[layer_path], source_classes, target_columns[layer_path], target_classes
            )
            if new_labels:
                new_outputs[parameter_path] = np.flatnonzero(np.isin(target_columns[layer_path], new_labels)).tolist()
        if array is None or array.shape != expected_shape:
            raise InputError(
                f"train.init_from={settings.train.init_from} does not match the config's architecture: it is a "
                f"{source_card.model.kind} model without a parameter {parameter_path} of shape {expected_shape}. "
                "Use the config that it was trained with."
            )
        flat_variables[key] = array
    return InitialWeights(
        variables=unflatten_dict(flat_variables),
        seen_scans=source_card.trained_on,
        known_classes=known_classes,
        new_outputs=new_outputs,
    )


def interpolate_weights(initial_weights: InitialWeights, tuned_variables: Variables, weight: float) -> Variables:
    """Returns (1 − `weight`) × the initial variables + `weight` × `tuned_variables`.

    The outputs of new classes, which were untrained, and arrays that are not floats keep their tuned values.
    """
    initial_arrays = flatten_dict(initial_weights.variables)
    interpolated = {}
    for key, tuned in flatten_dict(tuned_variables).items():
        array = np.array(tuned)
        if array.dtype.kind == "f":
            array[...] = (1 - weight) * np.asarray(initial_arrays[key]) + weight * array
            if new_columns := initial_weights.new_outputs.get("/".join(map(str, key[1:]))):
                array[..., new_columns] = np.asarray(tuned)[..., new_columns]
        interpolated[key] = array
    return unflatten_dict(interpolated)


def remap_class_columns(
    weights: np.ndarray,
    source_columns: np.ndarray,
    source_classes: Sequence[str],
    target_columns: np.ndarray,
    target_classes: Sequence[str],
) -> np.ndarray | None:
    """Adapts an output layer's kernel or bias to a different list of classes.

    Class-agnostic columns and those of classes with the same name are copied. A new class is initialized with the mean
    over the source classes.

    Args:
      weights: [..., C_source].
      source_columns: [C_source], the label of each column, or a negative value for a class-agnostic column.
      source_classes: the class names that `source_columns` indexes.
      target_columns: [C_target], as `source_columns`.
      target_classes: the class names that `target_columns` indexes.

    Returns:
      [..., C_target], or None if the two layers differ in more than their classes.
    """
    weights_by_class = {
        normalize_name(name): weights[..., source_columns == label] for label, name in enumerate(source_classes)
    }
    mean_weights: np.ndarray = np.mean(list(weights_by_class.values()), axis=0)
    class_weights = [weights_by_class.get(normalize_name(name), mean_weights) for name in target_classes]
    sorted_by_label = np.concatenate([weights[..., source_columns < 0], *class_weights], axis=-1)
    if sorted_by_label.shape[-1] != len(target_columns):
        return None
    inverse_permutation = np.argsort(np.argsort(target_columns, kind="stable"))
    return sorted_by_label[..., inverse_permutation]
