"""The model that a run fine-tunes: its copy in the run directory, and the network and input size that it gives."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tfds_thz.files.atomic import write_atomic
from tfds_thz.files.remote import ensure_local_file
from thz_jax.detectors.ensemble import EnsembleSettings
from thz_jax.detectors.interface import Variables
from thz_jax.detectors.relabelled import RelabelledSettings, get_source_variables
from thz_jax.devices import distributed
from thz_jax.inference.ensemble import EnsembleMember, split_ensemble
from thz_jax.inference.model_file import ModelCard, read_model, resolve_model_path

_MAX_RESIZE_FACTOR = 1.5


class StartingModel(NamedTuple):
    """The whole model that `train.init_from` names, which may be an ensemble."""

    card: ModelCard
    variables: Variables


def load_starting_model(init_from: str, copy_path: Path, is_resumed: bool) -> StartingModel:
    """Returns the starting model on every process. Only process 0 reads and writes files.

    Args:
      init_from: the value of `train.init_from`.
      copy_path: the model's copy in the run directory. It is written unless a resumed run already has it.
      is_resumed: whether the run has a checkpoint, on process 0.
    """

    def read_copy() -> tuple[dict[str, Any], Variables]:
        if not (is_resumed and copy_path.exists()):
            with ensure_local_file(resolve_model_path(init_from)) as local_path:
                write_atomic(copy_path, local_path.read_bytes())
        card, variables = read_model(copy_path)
        return card.model_dump(), variables  # the settings classes of a plug-in may not be picklable

    card_fields, variables = distributed.run_on_primary(read_copy)
    return StartingModel(ModelCard.model_validate(card_fields), variables)


def read_trainable_network(init_from: str) -> tuple[ModelCard, Variables]:
    """Reads the network whose weights are fine-tuned: an ensemble's first member, or a relabelled model's source."""
    card, variables = read_model(resolve_model_path(init_from))
    while isinstance(card.model, EnsembleSettings | RelabelledSettings):
        if isinstance(card.model, RelabelledSettings):
            source_fields = {"model": card.model.source, "classes": card.model.source_classes, "single_class": False}
            card, variables = card.model_copy(update=source_fields), get_source_variables(variables)
        else:
            first_member = split_ensemble(EnsembleMember(init_from, card, variables))[0]
            card, variables = first_member.card, first_member.variables
    return card, variables


def choose_input_size(native_hw: tuple[int, int], starting_hw: tuple[int, int]) -> tuple[int, int]:
    """Returns `starting_hw` if both its sides are within a factor of 1.5 of `native_hw`, and otherwise `native_hw`.

    Scans of a similar size show a person at the starting model's scale once they are resized to its input size.
    """
    ratios = np.divide(starting_hw, native_hw)
    return starting_hw if np.maximum(ratios, 1 / ratios).max() <= _MAX_RESIZE_FACTOR else native_hw
