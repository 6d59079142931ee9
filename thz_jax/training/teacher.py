"""Loads a run's distillation teacher, from a copy in the run directory that pins it for the whole run."""

from pathlib import Path
from typing import Any, NamedTuple

from tfds_thz.errors import InputError
from tfds_thz.files.atomic import write_atomic
from tfds_thz.files.remote import ensure_local_file
from thz_jax.detectors.interface import Detector, Variables
from thz_jax.detectors.relabelled import RelabelledSettings
from thz_jax.devices import distributed
from thz_jax.inference.model_file import SHIPPED_MODELS, ModelCard, read_model, resolve_model_path
from thz_jax.training.monitor import get_primary_logger
from thz_jax.training.settings import Settings

logger = get_primary_logger(__name__)

_TEACHER_REMEDY = "or disable distillation with --config.train.teacher="


class Teacher(NamedTuple):
    """A trained model whose outputs on each training image are the student's distillation targets."""

    card: ModelCard
    detector: Detector
    variables: Variables


def load_teacher(settings: Settings, input_hw: tuple[int, int], copy_path: Path, is_resumed: bool) -> Teacher | None:
    """Returns the run's teacher on every process. Only process 0 reads and writes files.

    A new run copies `train.teacher` to `copy_path`, and a resumed run reads only that copy: a shipped model changes
    between releases, and another run's model while that run trains.

    Args:
      settings: the student's settings.
      input_hw: the student's input size.
      copy_path: the path of the teacher's copy in the run directory.
      is_resumed: whether the run has a checkpoint.

    Returns:
      None if no teacher is set, or if a fine-tuning run names a shipped teacher that does not match its data.

    Raises:
      InputError: if the teacher does not exist, is corrupt, or is incompatible in any other case.
    """

    def read_copy() -> tuple[dict[str, Any], Variables] | None:
        if not (is_resumed and copy_path.exists()) and not _copy_teacher(settings, input_hw, copy_path, is_resumed):
            copy_path.unlink(missing_ok=True)  # of an earlier attempt that saved no checkpoint
            return None
        card, variables = read_model(copy_path)
        return card.model_dump(), variables  # the settings classes of a plug-in may not be picklable

    stored_teacher = distributed.run_on_primary(read_copy)
    if stored_teacher is None:
        return None
    card_fields, variables = stored_teacher
    card = ModelCard.model_validate(card_fields)
    detector = card.model.build_with_precision(settings.train.precision, len(settings.data.detected_classes))
    return Teacher(card=card, detector=detector, variables=variables)


def _copy_teacher(settings: Settings, input_hw: tuple[int, int], copy_path: Path, is_resumed: bool) -> bool:
    """Validates `train.teacher` and copies its file to `copy_path`. Returns False if the run has no teacher."""
    name = settings.train.teacher
    if not name:
        return False
    try:
        model_path = resolve_model_path(name)
    except InputError as error:
        raise InputError(
            f"the config distills from train.teacher={name}, but {str(error).rstrip('.')}. "
            f"Set --config.train.teacher to a trained model, {_TEACHER_REMEDY}"
        ) from None
    card, _ = read_model(model_path)
    if not settings.model.can_learn_from(card.model):
        if isinstance(card.model, RelabelledSettings):
            raise InputError(
                f"train.teacher={name} is a starting model under new class names, which cannot be distilled. Run its "
                f"training command again with --config.train.interpolation=0.5,1, {_TEACHER_REMEDY}"
            )
        raise InputError(
            f"a {settings.model.kind} model cannot be distilled from train.teacher={name}, a {card.model.kind} model. "
            "Of the bundled detectors only compact supports distillation, from a compact model or an ensemble of them."
        )

    if requirements := _format_unmet_requirements(card, settings, input_hw):
        # A shipped teacher cannot match the custom data on which a user fine-tunes, so that is not an error.
        if settings.train.init_from and model_path in SHIPPED_MODELS.values():
            logger.warning(
                f"Fine-tuning without distillation: the config sets train.teacher={name}, which requires "
                f"{requirements}. Pass --config.train.teacher= to hide this warning."
            )
            return False
        raise InputError(
            f"train.teacher={name} was trained on different data: it requires {requirements}. "
            f"Set a teacher that was trained on your data, {_TEACHER_REMEDY}"
        )

    if is_resumed:  # runs up to format 5 kept no copy
        logger.warning(
            f"The run has no copy of its teacher, so it resumes with the current train.teacher={name}, which may have "
            "changed since the run started."
        )
    with ensure_local_file(model_path) as local_path:
        write_atomic(copy_path, local_path.read_bytes())
    return True


def _format_unmet_requirements(card: ModelCard, settings: Settings, input_hw: tuple[int, int]) -> str:
    """Returns the values of the `data` fields that the teacher requires and the student lacks, or an empty string."""
    data = settings.data
    compared_fields = {
        "classes": (card.classes, data.classes),
        "single_class": (card.single_class, data.single_class),
        "intensity_rule": (card.intensity_rule, data.intensity_rule),
        "input_size": (card.input_hw, input_hw),
    }
    return " and ".join(
        f"data.{field}={teacher_value}"
        for field, (teacher_value, student_value) in compared_fields.items()
        if teacher_value != student_value
    )
