"""Out-of-distribution detection: an image is valid if its statistics lie within the range of the training scans."""

import math
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from thz_jax.data.letterbox import resize_to_fit
from thz_jax.quality.border_crop import FrameGeometry, measure_frame
from thz_jax.quality.checks import (
    CHECKS,
    COLOUR_IMAGE_CAUSE,
    DEFAULT_NUM_STDDEVS,
    NATIVE_RESOLUTION_CHECKS,
    CheckResults,
    get_line_artifact_check,
)
from thz_jax.quality.damage_limit import NETWORK_VERSION, DamageLimit
from thz_jax.quality.image_statistics import GRID_COLUMNS, GRID_ROWS, ImageStatistics, compute_image_statistics
from thz_jax.quality.line_artifacts import LineArtifact, find_line_artifacts, sample_lines
from thz_jax.structures.batch import Array
from thz_jax.structures.schema import Schema

_MAX_PCA_COMPONENTS = 6  # with more, the PCA starts to reconstruct a body with a missing part
_FOLD_COUNT = 5
_OUTLIER_FRACTION = 0.001
_MIN_CONTRAST = 2.0
_FLIPPED_CELL_INDICES = np.arange(GRID_ROWS * GRID_COLUMNS, dtype=np.int32).reshape(GRID_ROWS, -1)[::-1].ravel()

_UPDATE_INSTRUCTION = (
    "run its training command again (a finished run is not retrained), or run thz calibrate --source with its training "
    "data."
)
_INCOMPLETE_LIMITS_WARNING = (
    "This model is from an earlier release and its training-set statistics are incomplete, so it accepts some corrupt "
    f"scans and rejects all colour images. To recompute the statistics, {_UPDATE_INSTRUCTION}"
)
_MISSING_DAMAGE_THRESHOLD_WARNING = (
    "This model has no threshold for this release's damage network, so it may clear a scan with local damage, such as "
    f"a blurred patch. To fit the threshold, {_UPDATE_INSTRUCTION}"
)
_UNSUPPORTED_SCANNER_WARNING = (
    "This model runs without the damage network, which scores its valid training scans far above those of the scanner "
    "that the network was trained on. So it may clear a scan with local damage, such as a blurred patch."
)


class AnomalyScores(NamedTuple):
    """How much the spatial distribution of detail in an image differs from that of the training scans.

    Attributes:
      reconstruction_error: [..., 1] the log RMS of the residual of `SpatialPca`.
      missing_detail: [..., 1] increases with the cells that have almost no detail but usually have much.
      flip_improvement: [..., 1] by how much a vertical flip lowers `reconstruction_error`, and at least 0.
    """

    reconstruction_error: Array
    missing_detail: Array
    flip_improvement: Array


class SpatialPca(Schema):
    """A PCA of `ImageStatistics.cell_detail`, whose grid is too coarse to identify a person.

    Attributes:
      mean: [cells].
      directions: [components, cells], the principal components.
    """

    mean: tuple[float, ...]
    directions: tuple[tuple[float, ...], ...]

    @classmethod
    def from_cell_detail(cls, cell_detail: np.ndarray) -> Self:
        """Fits the PCA to `cell_detail` [images, cells]."""
        mean = cell_detail.mean(axis=0)
        component_count = min(_MAX_PCA_COMPONENTS, len(cell_detail) // 10)
        components = np.linalg.svd(cell_detail - mean, full_matrices=False).Vh[:component_count]
        return cls(mean=mean.astype(float).round(3).tolist(), directions=components.astype(float).round(4).tolist())

    @cached_property
    def _mean_and_components(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.mean, np.float32), np.array(self.directions, np.float32).reshape(-1, len(self.mean))

    def compute_anomaly_scores(self, cell_detail: Array) -> AnomalyScores:
        """Computes the scores of `cell_detail` [..., cells]."""
        xp = cell_detail.__array_namespace__()
        mean, _ = self._mean_and_components
        error = self._compute_reconstruction_error(cell_detail)
        flipped_error = self._compute_reconstruction_error(xp.take(cell_detail, _FLIPPED_CELL_INDICES, axis=-1))
        return AnomalyScores(
            reconstruction_error=error,
            missing_detail=(xp.maximum(mean - 4 * cell_detail, 0) ** 4).sum(axis=-1, keepdims=True),
            flip_improvement=xp.maximum(error - flipped_error, 0),
        )

    def _compute_reconstruction_error(self, cell_detail: Array) -> Array:
        xp = cell_detail.__array_namespace__()
        mean, components = self._mean_and_components
        residual = cell_detail - mean
        for component in components:
            residual = residual - (residual * component).sum(axis=-1, keepdims=True) * component
        return xp.log(xp.square(residual).mean(axis=-1, keepdims=True) + 1e-4) / 2


class InputValidator(Schema):
    """The limits within which an image is valid input for a model. It is stored as `ModelCard.suitability`.

    Attributes:
      limits: upper limits, by the name of a check or of a line artifact. A check without an entry is skipped. A line
        artifact without an entry uses `LineArtifactCheck.default_limit`.
      layout: the spatial distribution of detail in the training scans.
      framing: the frame geometry of the training scans.
      in_colour: whether the training scans were colour images.
      damage: the limit on the damage network's score, or None if none was fitted.
    """

    limits: dict[str, tuple[float, ...]]
    layout: SpatialPca | None = None
    framing: FrameGeometry | None = None
    in_colour: bool = False
    damage: DamageLimit | None = None

    @classmethod
    def from_defaults(cls, canvas_hw: tuple[int, int]) -> Self:
        """Returns limits that hold for any scanner, for a model with the input size `canvas_hw`.

        They reject an image that is blank, pure noise or truncated, or that has a severe line artifact.
        """
        limits: dict[str, tuple[float, ...]] = {"blank": (-_MIN_CONTRAST,), "cut_off": (0.99,), "grainy": (-0.03,)}
        aspect_ratio = canvas_hw[0] / canvas_hw[1]
        # A square input size may have been chosen for scans of any shape, but a tall one only for tall scans.
        if aspect_ratio >= 1.5:
            limits["wide"] = (-math.log(0.8 * aspect_ratio),)
        return cls(limits=limits)

    @classmethod
    def from_scans(cls, scans: Iterable[np.ndarray], canvas_hw: tuple[int, int], in_colour: bool = False) -> Self:
        """Fits the limits to the training scans, and to a mirrored and resampled copy of each.

        The damage threshold is fitted to the originals only.

        Args:
          scans: uint8 [H, W] each. Blank ones are skipped. If fewer than two remain, the default limits apply.
          canvas_hw: the model's input size.
          in_colour: whether the scans were converted from colour images.
        """
        from thz_jax.quality.damage_network import load_damage_network  # imports JAX, which worker processes must not

        image_statistics = []  # two entries per scan: the original, then its copy
        artifact_peaks = []
        frames = []
        network = load_damage_network()
        damage_scores = []
        for pixels in scans:
            resized = resize_to_fit(pixels, canvas_hw)
            statistics, artifacts = _analyze_image(resized, pixels.shape, may_have_border=False)
            if statistics.contrast < _MIN_CONTRAST:
                continue
            copy = _round_trip_resize(resized[:, ::-1])
            copy_statistics, copy_artifacts = _analyze_image(copy, pixels.shape, may_have_border=False)
            image_statistics += [statistics, copy_statistics]
            artifact_peaks.append(
                {name: max(artifacts[name].strength.max(), copy_artifacts[name].strength.max()) for name in artifacts}
            )
            frames.append(measure_frame(pixels))
            damage_scores.append(network.compute_score(resized, canvas_hw))
        scan_count = len(frames)
        if scan_count < 2:
            return cls.from_defaults(canvas_hw).model_copy(update={"in_colour": in_colour})

        statistics = ImageStatistics(*map(np.stack, zip(*image_statistics, strict=True)))
        anomaly_scores = _cross_validate_anomaly_scores(statistics.cell_detail)
        # A shorter or taller person has the same gaps, above the hands and at the joints, in neighbouring rows.
        padded_blank_rows = np.pad(statistics.blank_rows, ((0, 0), (1, 1)))
        statistics = statistics._replace(blank_rows=sliding_window_view(padded_blank_rows, 3, axis=1).max(axis=-1))

        limits: dict[str, tuple[float, ...]] = {"blank": (-_MIN_CONTRAST,)}
        for name, check in CHECKS.items():
            values = check.get_values(statistics, anomaly_scores)
            if name in NATIVE_RESOLUTION_CHECKS:
                values = values[::2]  # without the resampled copies
            limits.setdefault(name, _compute_limits(values, scan_count, check.min_margin))
        for name in artifact_peaks[0]:
            artifact_check = get_line_artifact_check(name)
            values = np.array([[scan_peaks[name]] for scan_peaks in artifact_peaks])
            limits[name] = _compute_limits(values, scan_count, artifact_check.min_margin, artifact_check.num_stddevs)
        return cls(
            limits=limits,
            layout=SpatialPca.from_cell_detail(statistics.cell_detail),
            framing=FrameGeometry.from_measurements(frames),
            in_colour=in_colour,
            damage=DamageLimit(network_version=NETWORK_VERSION, threshold=network.fit_threshold(damage_scores)),
        )

    @property
    def has_line_artifact_limits(self) -> bool:
        """Whether limits on line artifacts were fitted to the training scans. If not, the default limits apply."""
        return "hole" in self.limits

    @property
    def damage_threshold(self) -> float | None:
        """The damage score above which an image is invalid, or None if the damage network is not used."""
        if self.damage and self.damage.network_version == NETWORK_VERSION:
            return self.damage.threshold
        return None

    @property
    def warning_message(self) -> str:
        """Which checks are missing and why, or "" if all of them apply."""
        if not self.has_line_artifact_limits:
            return _INCOMPLETE_LIMITS_WARNING
        if self.damage is None or self.damage.network_version != NETWORK_VERSION:
            return _MISSING_DAMAGE_THRESHOLD_WARNING
        return _UNSUPPORTED_SCANNER_WARNING if self.damage.threshold is None else ""

    def list_accepted_sizes(self, scan_size_hw: tuple[int, int] | None) -> list[tuple[int, int]]:
        """Returns the sizes that a valid scan may have, in ascending order. If it is empty, any size is valid.

        Args:
          scan_size_hw: the size that the user states, if any.
        """
        sizes_hw = {scan_size_hw} if scan_size_hw else set()
        if self.framing and self.framing.has_fixed_size:
            sizes_hw.add(self.framing.size_hw)
        return sorted(sizes_hw)

    def run_checks(self, pixels: Array, source_hw: Array, may_have_border: bool = False) -> CheckResults:
        """Runs the checks on the image's content, except the damage network, on NumPy arrays or inside an export.

        Args:
          pixels: [H, W] in 0..255, at the network's input resolution.
          source_hw: [2] the size of the image before it was resized.
          may_have_border: whether part of a blank border may remain around `pixels`.
        """
        # Without fitted limits it is unknown whether the training scans had a border.
        statistics, artifacts = _analyze_image(pixels, source_hw, may_have_border or not self.has_line_artifact_limits)
        anomaly_scores = self.layout.compute_anomaly_scores(statistics.cell_detail) if self.layout else None

        failed = {}
        for name, check in CHECKS.items():
            if name not in self.limits:
                continue
            values = check.get_values(statistics, anomaly_scores).reshape(-1)
            failed[name] = (values > np.array(self.limits[name], np.float32)).any()
            if name in NATIVE_RESOLUTION_CHECKS and self.framing:
                failed[name] &= (source_hw == np.array(self.framing.size_hw, np.float32)).all()

        limit_ratios = {}
        for name, artifact in artifacts.items():
            limit = self.limits[name][0] if name in self.limits else get_line_artifact_check(name).default_limit
            if limit < math.inf:
                limit_ratios[name] = artifact.strength.max() / limit
                failed[name] = limit_ratios[name] > 1
        return CheckResults(failed, artifacts, limit_ratios)

    def get_colour_failure_cause(self, in_colour: bool) -> str:
        """Returns the cause for rejecting a colour image if the training scans were greyscale, and otherwise ""."""
        return COLOUR_IMAGE_CAUSE if in_colour and not self.in_colour else ""


def _analyze_image(
    pixels: Array, source_hw: Array, may_have_border: bool
) -> tuple[ImageStatistics, dict[str, LineArtifact]]:
    rows, columns = sample_lines(pixels)
    statistics = compute_image_statistics(pixels, source_hw, (rows, columns))
    return statistics, find_line_artifacts(rows, columns, may_have_border)


def _round_trip_resize(pixels: np.ndarray) -> np.ndarray:
    """Upsamples by 2 and downsamples again, to simulate a scan that was saved at another size."""
    height, width = pixels.shape
    return resize_to_fit(resize_to_fit(pixels, (2 * height, 2 * width)), (height, width))


def _cross_validate_anomaly_scores(cell_detail: np.ndarray) -> AnomalyScores:
    """Scores each image with a PCA that was fitted without it, as will be the case for a new scan.

    Args:
      cell_detail: [2 * scans, cells]. Each scan is followed by its copy, and both go into the same fold.
    """
    index_pairs = np.arange(len(cell_detail)).reshape(-1, 2)
    fold_scores = []
    for fold in np.array_split(index_pairs, min(_FOLD_COUNT, len(index_pairs))):
        held_out_indices = fold.ravel()
        pca = SpatialPca.from_cell_detail(np.delete(cell_detail, held_out_indices, axis=0))
        fold_scores.append(pca.compute_anomaly_scores(cell_detail[held_out_indices]))
    return AnomalyScores(*map(np.concatenate, zip(*fold_scores, strict=True)))


def _compute_limits(
    values: np.ndarray, scan_count: int, min_margin: float, num_stddevs: float = DEFAULT_NUM_STDDEVS
) -> tuple[float, ...]:
    """Returns an upper limit for each component of `values` [images, ...].

    A small training set covers less of the true range, so the margin increases as `scan_count` decreases.
    """
    values = values.reshape(len(values), -1)
    margin = np.maximum(min_margin, (num_stddevs + 14 / math.sqrt(scan_count)) * values.std(axis=0))
    return tuple((np.quantile(values, 1 - _OUTLIER_FRACTION, axis=0) + margin).astype(float).round(4).tolist())
