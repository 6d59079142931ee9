"""`Model`: a trained detector with its preprocessing and its alarm threshold."""

import operator
import os
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast, get_args, overload

import numpy as np
from PIL import Image

from tfds_thz.errors import InputError
from tfds_thz.files.remote import AnyPath
from tfds_thz.files.sources import SourcePaths
from tfds_thz.scans.images import check_image_size
from thz_jax.data.prefetch import prefetch_map_in_processes
from thz_jax.data.settings import SINGLE_CLASS
from thz_jax.detectors.interface import Variables, prepare_inference_variables
from thz_jax.devices.batched_inference import BatchedPmap, replicate_variables, to_scan_detections
from thz_jax.devices.precision import Precision, resolve_precision
from thz_jax.inference import introspection, programs, trace_cache
from thz_jax.inference.export import ExportFormat, ScanDtype, make_input_spec, write_export
from thz_jax.inference.image_loading import EncodedImage, ScanInput, SupportsArray, is_single_scan
from thz_jax.inference.input_files import find_scan_files
from thz_jax.inference.model_file import Mode, ModelCard, get_model_name, read_model, resolve_model_path
from thz_jax.inference.preprocessing import (
    DeviceInput,
    NetworkInput,
    PreprocessedImage,
    Preprocessor,
    apply_damage_limit,
    expand_scan_path,
)
from thz_jax.inference.result import UNREADABLE, ScanResult
from thz_jax.metrics.detections import Detections
from thz_jax.metrics.operating_point import Calibration
from thz_jax.quality.input_validation import InputValidator
from thz_jax.structures.batch import ScoredBoxes

_NO_DETECTIONS = Detections.from_unsorted([], [], [])


class ImagePredictions(NamedTuple):
    """The predictions for one scan that evaluation needs.

    Attributes:
      detections: the boxes after NMS.
      candidates: the boxes before NMS.
      is_suitable: whether the scan passed input validation.
    """

    detections: Detections
    candidates: Detections
    is_suitable: bool


class Model:
    """A trained detector with its preprocessing and its alarm threshold. Create one with `thz_jax.load`.

    Args:
      card: the model's metadata, as from `read_model`.
      variables: the network's weights.
      fast, max_pfa, threshold, precision, scan_size_hw: as in `thz_jax.load`.
      name: the model's name in reports and logs.

    Attributes:
      card: everything that the model file stores besides the weights.
      classes: the class names, indexed by label.
      mode: "fast" if test-time augmentation (TTA) is disabled by `fast`, and otherwise "accurate".
      precision: "float32" or "bfloat16".
      scan_size_hw: the stated (height, width) of the scans, or None.
      preprocessor: decodes, letterboxes and validates scans, without the detector.
      operating_point: the alarm threshold, with the error rates measured at it in calibration.
      validation_failure_reason: why the model cannot return the verdict "clear", or "" if it can.
      path: the model file, or None if the model was not loaded from one.

    Example:
      model = thz_jax.load()
      print(model.classes, model.operating_point.threshold)
      print(model.detect("scan.png").verdict)
    """

    def __init__(
        self,
        card: ModelCard,
        variables: Variables,
        fast: bool = False,
        max_pfa: float | None = None,
        *,
        threshold: float | None = None,
        precision: Precision = "auto",
        scan_size_hw: tuple[int, int] | None = None,
        name: str = "model",
    ) -> None:
        _check_options(max_pfa, threshold, precision)
        self.scan_size_hw = None if scan_size_hw is None else validate_size_hw(scan_size_hw, "scan_size_hw")
        self.card = card
        self.variables = variables
        self.name = name
        self.path: Path | None = None
        self.fast = fast and card.model.has_fast_mode
        self.mode: Mode = "fast" if self.fast else "accurate"
        self.classes = SINGLE_CLASS if card.single_class else card.classes
        self.input_validator = card.suitability or InputValidator.from_defaults(card.input_hw)

        calibration = card.calibration.get(self.mode)
        if threshold is None:
            pfa_limit = card.max_pfa if max_pfa is None else max_pfa
            self.operating_point = (calibration or Calibration()).select_operating_point(pfa_limit)
        else:
            self.operating_point = (calibration or Calibration()).override_threshold(threshold)
        self.validation_failure_reason = _get_validation_failure_reason(calibration, card.max_pfa)
        self._has_warned = False

        self.precision = resolve_precision(precision)
        self.detector = card.model.build_with_precision(self.precision, len(self.classes))
        is_builtin = trace_cache.is_builtin(card.model)
        if is_builtin:  # a plug-in's layers may require float32 kernels
            variables = prepare_inference_variables(self.detector, variables)
        self._device_variables = replicate_variables(variables)
        self.preprocessor = Preprocessor(card.intensity_rule, self.input_validator, card.input_hw, self.scan_size_hw)
        get_programs = programs.get_shared_programs if is_builtin else programs.build_programs
        self._candidates_program, self._detections_program = get_programs(
            self.detector, self.fast, self._has_damage_network, card.input_hw
        )

    @property
    def _has_damage_network(self) -> bool:
        return self.input_validator.damage_threshold is not None

    def __repr__(self) -> str:
        class_count = len(self.classes)
        return (
            f"<Model {self.name}: {self.card.model.kind}, {class_count} {'classes' if class_count > 1 else 'class'}, "
            f"{self.mode}, {self.precision}, threshold {self.operating_point.threshold:.3f}>"
        )

    @property
    def warning_messages(self) -> list[str]:
        """The limitations of this model, which must be shown once to anyone who relies on its verdicts."""
        if self.validation_failure_reason:
            return [f"Every scan without an alarm is unsuitable: {self.validation_failure_reason}."]
        messages = [message] if (message := self.input_validator.warning_message) else []
        calibration = self.card.calibration[self.mode]
        if sample_size_warning := calibration.format_sample_size_warning(self.operating_point.max_pfa):
            messages.append(sample_size_warning)
        return messages

    @property
    def alarm_rule(self) -> str:
        """A description of the alarm threshold, with the misses and false alarms that it gave in calibration."""
        calibration = self.card.calibration.get(self.mode, Calibration())
        error_rates = calibration.format_error_rates(self.operating_point.threshold)
        return f"An alarm is a box with {self.operating_point}. {error_rates}".rstrip()

    # Strings, bytes, files and arrays are also iterable, so the overloads overlap. The first match is the correct one.
    @overload
    def detect(  # type: ignore[overload-overlap]
        self, scans: EncodedImage | Image.Image | np.ndarray[tuple[int, int], Any]
    ) -> ScanResult: ...
    @overload
    def detect(self, scans: AnyPath | SupportsArray) -> ScanResult | list[ScanResult]: ...  # type: ignore[overload-overlap]
    @overload
    def detect(self, scans: Iterable[ScanInput]) -> list[ScanResult]: ...
    def detect(self, scans: ScanInput | Iterable[ScanInput]) -> ScanResult | list[ScanResult]:
        """Detects objects in one scan or in several.

        The first call emits `warning_messages` as warnings.

        Args:
          scans: one scan, as a file path, the bytes of an image file, a binary file object, a Pillow image, or an
            integer or float array [H, W] or [H, W, 1|3|4]. Or several, as a directory, an iterable of the above, or
            an array [N, H, W] or [N, H, W, 1|3|4]. Several scans are prefetched and batched, which is faster.

        Returns:
          A `ScanResult` for one scan, and a list of them for several.

        Raises:
          InputError: if a scan is unreadable. `judge` returns the verdict "UNREADABLE" instead.

        Example:
          result = model.detect("scan.png")
          print(result.verdict, result.alarms.names, result.alarms.boxes_xyxy)
          verdicts = [result.verdict for result in model.detect("my_scans/JPEGImages")]
        """
        if not self._has_warned:
            for message in self.warning_messages:
                warnings.warn(message, stacklevel=2)
            self._has_warned = True
        inputs: Any = expand_scan_path(scans) if isinstance(scans, str | os.PathLike) else scans
        if is_single_scan(inputs):
            result = self.predict_one(inputs)
            _raise_if_unreadable(result)
            return result
        results = []
        for result in self.judge(inputs):
            _raise_if_unreadable(result)
            # The pixels of many files may not fit in memory, and `plot` can read a file again.
            results.append(replace(result, pixels=None) if result.path else result)
        return results

    def judge(self, scans: ScanInput | Iterable[ScanInput]) -> Iterator[ScanResult]:
        """Runs streaming inference: yields one result per scan, in order, while worker processes prefetch.

        Args:
          scans: one scan or several, as for `detect`. An unreadable scan gets the verdict "UNREADABLE".

        Example:
          for result in model.judge(["scan.png", "missing.png"]):
              print(result.path, result.verdict)
        """
        images = prefetch_map_in_processes(
            self.preprocessor.load_and_preprocess, _as_scan_iterable(scans), lambda image: image.pixels is None
        )
        return self._predict_preprocessed(images)

    def predict_one(self, scan: ScanInput) -> ScanResult:
        """Returns the result that `judge` gives for `scan`, without starting worker processes."""
        return next(self._predict_preprocessed([self.preprocessor.load_and_preprocess(scan)]))

    def predict_with_candidates(self, scans: Iterable[np.ndarray]) -> Iterator[ImagePredictions]:
        """Yields the boxes before and after NMS for each of `scans`, which are uint8 [H, W] of any sizes."""
        pending_inputs: deque[NetworkInput] = deque()

        def generate_images() -> Iterator[DeviceInput]:
            for network_input in prefetch_map_in_processes(self.preprocessor.preprocess_image, scans):
                pending_inputs.append(network_input)
                yield network_input.device_input

        for detections, candidates, damage_peak in self._candidates_program(self._device_variables, generate_images()):
            network_input = apply_damage_limit(
                pending_inputs.popleft(), damage_peak, self.input_validator.damage_threshold
            )
            yield ImagePredictions(
                detections=_to_source_coordinates(detections, network_input),
                candidates=_to_source_coordinates(candidates, network_input),
                is_suitable=not network_input.cause,
            )

    def extract_features(self, scan: ScanInput) -> dict[int, np.ndarray]:
        """Returns the backbone's feature maps for one scan, as float32 [H, W, C] by level, without TTA.

        Each covers the scan's `window_xyxy`. An ensemble concatenates the channels of its members.

        Example:
          embedding = model.extract_features("scan.png")[4].mean(axis=(0, 1))
        """
        image = self.preprocessor.load_and_preprocess(scan)
        return introspection.extract_features(self.detector, self._device_variables, image)

    def compute_heatmap(self, scan: ScanInput) -> np.ndarray:
        """Returns the object score of each pixel of one scan, as float32 [H, W] in [0, 1], without TTA.

        Example:
          Image.fromarray(np.uint8(255 * model.compute_heatmap("scan.png"))).save("heatmap.png")
        """
        image = self.preprocessor.load_and_preprocess(scan)
        return introspection.compute_heatmap(self.detector, self._device_variables, image)

    def warm_up(self) -> None:
        """Compiles the network for every batch size that prediction uses, so that no later scan waits for that.

        Example:
          model.warm_up()  # at startup, before the first request
        """
        blank_input = self.preprocessor.preprocess_image(np.zeros(self.card.input_hw, np.uint8))
        self._detections_program.warm_up(self._device_variables, blank_input.device_input)

    def enable_trace_cache(self, cache_directory: Path) -> None:
        """Caches the traced network in `cache_directory`, unless it uses a plug-in.

        This is for a short-lived process, in which tracing is a large part of the latency.
        """
        if not trace_cache.is_builtin(self.card.model):
            return
        settings_key = repr((self.card.model, len(self.classes), self.precision, self.fast, self._has_damage_network))
        function = partial(programs.run_networks, self.detector, self.fast, self._has_damage_network)
        cached_function = trace_cache.cache_trace(function, settings_key, cache_directory)
        self._detections_program = BatchedPmap(cached_function, self.card.input_hw)

    def evaluate(
        self,
        source: SourcePaths = "",
        split: str | None = None,
        *,
        out: AnyPath | None = None,
        gallery: bool = False,
        **data: Any,
    ) -> dict[str, Any]:
        """Evaluates the model on annotated scans.

        Args:
          source: a directory or zip file of annotated scans, or a list of them. By default the public dataset.
          split: "train", "val", "test" or "all". The default is "test", or "all" if the source defines no split and
            contains none of the model's training scans.
          out: an output directory for the report and the other result files. By default nothing is written.
          gallery: also write gallery.html, which shows the scans. Requires `out`.
          data: fields of the config's `data` group, such as `unannotated_is_clean=True`.

        Returns:
          The contents of metrics.json.

        Example:
          metrics = model.evaluate("my_scans", "val")
          print(metrics["voc"]["map"], metrics["operating_point"]["pd"])
        """
        from thz_jax.api.evaluation import evaluate_model  # a higher layer, which prediction does not need

        return evaluate_model(self, self.name, source, split, out=out, gallery=gallery, **data)

    def calibrate(
        self,
        out: AnyPath,
        *,
        empty: AnyPath | None = None,
        source: SourcePaths = "",
        max_pfa: float | None = None,
        force: bool = False,
        **data: Any,
    ) -> "Model":
        """Writes a copy of the model with a new alarm threshold, and logs how its error rates change.

        At least one of `empty` and `source` is required.

        Args:
          out: the path of a new file, ending in .safetensors.
          empty: a directory of scans of people who carry no object. They need no annotations.
          source: annotated scans on which the misses are measured. By default the stored val scores are used.
          max_pfa: the maximum fraction of the empty scans that may raise an alarm. By default this model's limit.
          force: write the file even if the scans show scanner drift, or a few outlying scans raise the threshold.
          data: further fields of the config's `data` group, for `source`.

        Returns:
          The copy, loaded with this model's mode and precision.

        Example:
          calibrated = model.calibrate("lane.safetensors", empty="empty_scans", max_pfa=0.05)
          print(calibrated.alarm_rule)
        """
        from thz_jax.api.calibration import calibrate_model  # a higher layer, which prediction does not need

        output_path = Path(out).expanduser()
        calibrate_model(
            self,
            output_path,
            empty_directory=Path(empty).expanduser() if empty else None,
            max_pfa=self.operating_point.max_pfa if max_pfa is None else max_pfa,
            data_overrides={"source": source, **data},
            force=force,
        )
        return load(output_path, fast=self.fast, precision=self.precision, scan_size_hw=self.scan_size_hw)

    def export(
        self,
        path: AnyPath,
        format: ExportFormat | None = None,
        size_hw: tuple[int, int] | None = None,
        dtype: ScanDtype = "uint8",
        batch_size: int | None = None,
    ) -> Path:
        """Exports the model as one float32 graph that maps a raw scan to boxes, scores, labels and a verdict.

        Args:
          path: the output file.
          format: "onnx" or "stablehlo". By default the suffix of `path`.
          size_hw: the (height, width) of the input scans. Like `scan_size_hw`, which is its default, it states the size
            that your software writes. Without either it is the model's input size.
          dtype: the dtype of the input scans. Use "uint16" for 12-bit scans.
          batch_size: the length of a leading axis of the input and of every output. By default there is none.

        Returns:
          The path of the written file.

        Example:
          model.export("thz.onnx", size_hw=(880, 335), dtype="uint16")
        """
        default_size_hw = self.scan_size_hw or self.card.input_hw
        size_hw = validate_size_hw(default_size_hw if size_hw is None else size_hw, "size_hw")
        return write_export(self, Path(path).expanduser(), format, make_input_spec(size_hw, dtype, batch_size))

    def _predict_preprocessed(self, images: Iterable[PreprocessedImage]) -> Iterator[ScanResult]:
        """Yields one result per image, in order. Unreadable images bypass the network."""
        pending_images: deque[PreprocessedImage] = deque()

        def generate_readable_images() -> Iterator[DeviceInput]:
            for image in images:
                pending_images.append(image)
                if image.network_input:
                    yield image.network_input.device_input

        for boxes, _, damage_peak in self._detections_program(self._device_variables, generate_readable_images()):
            while not (image := pending_images.popleft()).network_input:
                yield self._build_result(image, _NO_DETECTIONS)
            network_input = apply_damage_limit(image.network_input, damage_peak, self.input_validator.damage_threshold)
            image = image._replace(network_input=network_input)
            yield self._build_result(image, _to_source_coordinates(boxes, network_input))
        for image in pending_images:
            yield self._build_result(image, _NO_DETECTIONS)

    def _build_result(self, image: PreprocessedImage, detections: Detections) -> ScanResult:
        build_result = partial(
            ScanResult,
            boxes_xyxy=detections.boxes_xyxy,
            scores=detections.scores,
            labels=detections.labels,
            classes=self.classes,
            operating_point=self.operating_point,
            intensity_rule=self.card.intensity_rule,
            path=image.path,
        )
        if image.pixels is None or image.network_input is None:
            return build_result(cause=image.error)
        height, width = image.pixels.shape
        return build_result(
            cause=self.validation_failure_reason or image.network_input.cause,
            size_hw=(height, width),
            window_xyxy=tuple(image.network_input.window_xyxy.astype(int).tolist()),
            pixels=image.pixels,
        )


def load(
    model: AnyPath | None = None,
    *,
    fast: bool = False,
    max_pfa: float | None = None,
    threshold: float | None = None,
    precision: Precision = "auto",
    scan_size_hw: tuple[int, int] | None = None,
) -> Model:
    """Loads a trained model.

    Args:
      model: a run directory, a model file, "shipped" or "shipped_fast". The default is "shipped", or "shipped_fast" if
        `fast` is set.
      fast: disable test-time augmentation (TTA).
      max_pfa: the maximum fraction of negative val scans that may raise an alarm. By default the model's stored limit.
      threshold: the minimum score of an alarm, in place of the one chosen on val. Mutually exclusive with `max_pfa`.
      precision: "float32", "bfloat16", or "auto" for bfloat16 on a GPU, a TPU or a CPU with bfloat16 instructions.
      scan_size_hw: the (height, width) at which your software writes scans, if not that of the training scans. A scan
        of any other size, apart from a blank margin, can raise an alarm but is not clear.

    Raises:
      InputError: if the model does not exist or is corrupt, or if an option is invalid.

    Example:
      model = thz_jax.load()
      small_model = thz_jax.load("shipped_fast", max_pfa=0.05)
    """
    path = resolve_model_path(model, fast)
    card, variables = read_model(path)
    loaded_model = Model(
        card,
        variables,
        fast=fast,
        max_pfa=max_pfa,
        threshold=threshold,
        precision=precision,
        scan_size_hw=scan_size_hw,
        name=get_model_name(path),
    )
    loaded_model.path = path
    return loaded_model


def check_max_pfa(max_pfa: float | None) -> None:
    """Raises `InputError` unless `max_pfa` is None or in [0, 1]."""
    if max_pfa is not None and not 0 <= max_pfa <= 1:
        raise InputError(f"max_pfa must be a fraction in [0, 1], such as 0.02, got {max_pfa}")


def validate_size_hw(size_hw: Any, parameter_name: str) -> tuple[int, int]:
    """Returns `size_hw` as a tuple. Raises `InputError` unless it is a valid (height, width) of a scan."""
    message = f"{parameter_name} must be a positive (height, width) in pixels, such as (880, 335), got {size_hw!r}"
    try:
        height, width = map(operator.index, size_hw)
    except (TypeError, ValueError):
        raise InputError(message) from None
    if min(height, width) < 1:
        raise InputError(message)
    check_image_size(height, width)
    return height, width


def _check_options(max_pfa: float | None, threshold: float | None, precision: str) -> None:
    check_max_pfa(max_pfa)
    if threshold is not None and not 0 <= threshold <= 1:
        raise InputError(f"threshold must be a score in [0, 1], such as 0.4, got {threshold}")
    if max_pfa is not None and threshold is not None:
        raise InputError(f"threshold and max_pfa are mutually exclusive, got {threshold=} and {max_pfa=}")
    if precision not in get_args(Precision):
        raise InputError(f"precision must be one of {', '.join(get_args(Precision))}, got {precision!r}")


def _as_scan_iterable(scans: Any) -> Iterable[ScanInput]:
    """Converts any input of `Model.detect` to an iterable of scans. A path, bytes or an image array is one scan."""
    if isinstance(scans, str | os.PathLike):
        return find_scan_files([expand_scan_path(scans)])
    return [scans] if is_single_scan(scans) else cast(Iterable[ScanInput], scans)


def _raise_if_unreadable(result: ScanResult) -> None:
    if result.verdict == UNREADABLE:
        raise InputError(f"{result.path}: {result.cause}" if result.path else result.cause)


def _get_validation_failure_reason(calibration: Calibration | None, max_pfa: float) -> str:
    """Returns why the val results do not justify a "clear" verdict, with the remedy, or "" if they do."""
    prefix = "the model cannot clear any scan, because"
    if calibration is None:
        return f"{prefix} its run has not finished; run its training command again"
    if not calibration.threat_scans:
        return f"{prefix} its val split contained no threat; add threat scans to it and train again"
    if not calibration.has_negligible_recall(max_pfa):
        return ""
    if calibration.has_chance_level_ap:
        problem = f"its val results are at chance level (single-class AP {calibration.single_class_ap:.1%})"
    else:
        detected_count = calibration.count_detected_threats(max_pfa)
        problem = f"it detected only {detected_count} of the {calibration.threat_scans} threats in val"
    return f"{prefix} {problem}; train it for longer or on more scans"


def _to_source_coordinates(boxes: ScoredBoxes, network_input: NetworkInput) -> Detections:
    """Converts boxes that are normalized to the cropped window into pixels of the source image."""
    left, top, right, bottom = network_input.window_xyxy.astype(int).tolist()
    detections = to_scan_detections(boxes, (bottom - top, right - left))
    if left or top:
        return replace(detections, boxes_xyxy=detections.boxes_xyxy + np.tile((left, top), 2))
    return detections
