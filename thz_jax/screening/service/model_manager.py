"""Loads, compiles and hot-swaps the service's model. A model receives requests only once it is fully compiled."""

import math
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from tfds_thz.errors import InputError
from tfds_thz.logs import get_logger
from tfds_thz.scans.images import encode_png
from thz_jax.devices.batched_inference import choose_per_device_batch_size
from thz_jax.inference.model import Model
from thz_jax.quality.drift_monitor import DriftMonitor, DriftState
from thz_jax.screening.people import parse_views
from thz_jax.screening.records import ModelInfo

logger = get_logger(__name__)

_MAX_SCANS_PER_BATCH = 32
_MAX_SCAN_AREA_FACTOR = 16


class LoadedModel(NamedTuple):
    """A compiled model, and the state that is replaced together with it."""

    model: Model
    info: ModelInfo
    drift_monitor: DriftMonitor
    max_people_per_batch: int
    max_scan_pixels: int
    """A larger scan is rejected without decoding it, since a small file can expand to gigabytes."""
    warnings: dict[str, str]
    """The model's own limitations, by kind."""


class ModelManager:
    """Holds the current model. The initial model is loaded at once to fail early, and compiled by the first `reload`.

    Args:
      load_model: reads the model from its file. It is called again by each later `reload`.
      views: the views required for each person, as for `resolve_view_names`. Defaults to the initial model's.
    """

    def __init__(self, load_model: Callable[[], Model], views: str | Sequence[str] | int | None) -> None:
        self._load_model = load_model
        self._has_explicit_views = views is not None
        self._initial_model: Model | None = load_model()
        self.view_names = resolve_view_names(self._initial_model.card.views if views is None else views)
        self.current: LoadedModel | None = None
        """None until the initial model is compiled."""
        self.stored_drift_state: DriftState | None = None
        """The state from before a restart, with which the initial model's drift monitor starts."""
        self._reload_warning = ""
        self._reload_lock = threading.Lock()

    def get_warnings(self) -> dict[str, str]:
        """Returns the active warnings about the model. The keys are the `kind` values of the metric `thz_warning`."""
        current = self.current
        if current is None:
            return {}
        warnings = current.warnings | current.drift_monitor.warnings
        if reload_warning := self._reload_warning:
            warnings["reload"] = reload_warning
        return warnings

    def get_drift_state(self) -> DriftState | None:
        """Returns the state that the next model's drift monitor continues from."""
        return self.current.drift_monitor.get_state() if self.current else self.stored_drift_state

    def reload(self) -> None:
        """Compiles the initial model or, on later calls, loads and compiles a new one, and makes it current.

        Raises:
          InputError: if a new model cannot be loaded or is incompatible. The current model keeps serving.
        """
        with self._reload_lock:
            try:
                model = self._initial_model
                self._initial_model = None
                if model is None:
                    model = self._load_model()
                    self._check_replacement(model)
                self.current = self._compile_model(model)
                self._reload_warning = ""
            except Exception as error:
                if self.current is None:
                    raise
                self._reload_warning = f"The new model was rejected, and the previous one is still in use: {error}"
                logger.error(self._reload_warning)
                raise InputError(self._reload_warning) from error
        logger.info(f"Model {model.name}, {model.mode} mode. {model.alarm_rule}")
        for message in model.warning_messages:
            logger.warning(message)

    def _check_replacement(self, new_model: Model) -> None:
        """Raises `InputError` if `new_model` failed validation and the current one did not, or has other views."""
        current_is_valid = self.current is not None and not self.current.model.validation_failure_reason
        if new_model.validation_failure_reason and current_is_valid:
            raise InputError(new_model.validation_failure_reason)
        if self._has_explicit_views:
            return
        new_view_names = resolve_view_names(new_model.card.views)
        if set(new_view_names) != set(self.view_names):
            raise InputError(f"it expects other views ({', '.join(new_view_names)}), which requires a restart")

    def _compile_model(self, model: Model) -> LoadedModel:
        model.warm_up()
        blank_scan = encode_png(np.zeros(model.card.input_hw, np.uint8))
        list(model.judge([blank_scan]))  # corrupt weights raise here, and not on the first request
        device_batch_size = jax.local_device_count() * choose_per_device_batch_size(model.card.input_hw)
        max_scans_per_batch = min(_MAX_SCANS_PER_BATCH, device_batch_size)
        info = ModelInfo.from_model(model)
        stated_scan_pixels = math.prod(model.scan_size_hw) if model.scan_size_hw else 0
        return LoadedModel(
            model=model,
            info=info,
            drift_monitor=DriftMonitor(model.card, model.mode, info.weights_crc32, self.get_drift_state()),
            max_people_per_batch=max(1, max_scans_per_batch // len(self.view_names)),
            max_scan_pixels=max(_MAX_SCAN_AREA_FACTOR * math.prod(model.card.input_hw), stated_scan_pixels),
            warnings=_collect_model_warnings(model),
        )


def _collect_model_warnings(model: Model) -> dict[str, str]:
    """Returns the warnings that `predict` prints for `model`, by kind."""
    if model.validation_failure_reason:
        return {"unproven": f"Nobody will be clear: {model.validation_failure_reason}."}
    return {"model": " ".join(model.warning_messages)} if model.warning_messages else {}


def resolve_view_names(views: str | Sequence[str] | int) -> tuple[str, ...]:
    """Returns the names of the form's file fields.

    Args:
      views: comma-separated names, a sequence of names, or a count, which gives view1, view2 and so on.
    """
    expected_views = parse_views(str(views) if isinstance(views, str | int) else ",".join(views))
    if isinstance(expected_views, int):
        return tuple(f"view{number}" for number in range(1, expected_views + 1))
    if "id" in expected_views:
        raise InputError("a view cannot be named id, which is the form field for the screening id")
    return expected_views
