"""The checks that an image must pass to be valid input for a model, and the message for each failure.

The keys of `CHECKS` and `LINE_ARTIFACT_CHECKS` are stored in model files, as the keys of `InputValidator.limits`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from thz_jax.quality.image_statistics import ImageStatistics
from thz_jax.quality.line_artifacts import LineArtifact
from thz_jax.structures.batch import Array

DEFAULT_NUM_STDDEVS = 0.75
"""The margin between a limit and the range of the training scans, in standard deviations, for a large training set."""


class Check(NamedTuple):
    """An upper limit on a global image statistic.

    Attributes:
      cause: the message for a failure.
      get_values: selects the values to check from the `ImageStatistics` and the `AnomalyScores` of an image. The
        image fails if any value exceeds its limit.
      min_margin: the minimum distance between a limit and the range of the training scans, so that re-encoding a scan
        does not make it fail.
    """

    cause: str
    get_values: Callable[[ImageStatistics, Any], Array]
    min_margin: float


CHECKS = {  # the first failure determines the cause, so the most basic checks come first
    "blank": Check("the image is blank", lambda statistics, _: -statistics.contrast, min_margin=math.inf),
    "wide": Check(
        "the image is too wide for its height: truncated, rotated, or of several views",
        lambda statistics, _: -statistics.aspect_ratio,
        min_margin=0.05,
    ),
    "narrow": Check(
        "the image is too narrow for its height: truncated, or of several views",
        lambda statistics, _: statistics.aspect_ratio,
        min_margin=0.05,
    ),
    "small": Check("the image resolution is too low", lambda statistics, _: -statistics.resolution, min_margin=0.4),
    "cut_off": Check(
        "the bottom of the image is blank, as if truncated",
        lambda statistics, _: statistics.blank_rows[..., -3:].min(axis=-1, keepdims=True),
        min_margin=0.25,
    ),
    "gaps": Check(
        "the image has blank rows where the training scans show a body",
        lambda statistics, _: statistics.blank_rows,
        min_margin=0.25,
    ),
    "grainy": Check(
        "the image is much noisier than the training scans",
        lambda statistics, _: statistics.noise,
        min_margin=0.15,
    ),
    "dark": Check(
        "the image is much darker or emptier than the training scans",
        lambda statistics, _: -statistics.brightness,
        min_margin=0.25,
    ),
    "bright": Check(
        "the image is much brighter than the training scans",
        lambda statistics, _: statistics.brightness,
        min_margin=0.25,
    ),
    "washed_out": Check(
        "the image has a raised black level or is in false colour",
        lambda statistics, _: statistics.min_level,
        min_margin=10,
    ),
    "patches": Check(
        "part of the image is occluded or overexposed",
        lambda statistics, _: statistics.uniform_fraction,
        min_margin=0.03,
    ),
    "layout": Check(
        "the image does not show a person as the training scans do: rotated, shifted, cropped, or absent",
        lambda _, anomaly_scores: anomaly_scores.reconstruction_error,
        min_margin=0.15,
    ),
    "holes": Check(
        "part of the person is missing or blacked out",
        lambda _, anomaly_scores: anomaly_scores.missing_detail,
        min_margin=6,
    ),
    "upside_down": Check(
        "the image is upside down", lambda _, anomaly_scores: anomaly_scores.flip_improvement, min_margin=0.2
    ),
    "legs": Check("part of a leg is missing or blacked out", lambda statistics, _: statistics.leg_gap, min_margin=0.8),
    "tones": Check(
        "the image has a different tone curve, such as a decibel scale or a colour map",
        lambda statistics, _: statistics.highlights,
        min_margin=0.3,
    ),
    "smeared": Check(
        "the image is blurred, smeared or ghosted",
        lambda statistics, _: -statistics.texture[..., 1:, :],
        min_margin=0.06,
    ),
    "blurred": Check(
        "the image is much more blurred than the training scans",
        lambda statistics, _: -statistics.sharpness,
        min_margin=0.1,
    ),
    "harsh": Check(
        "the image has much sharper edges than the training scans",
        lambda statistics, _: statistics.sharpness,
        min_margin=0.2,
    ),
    "softened": Check(
        "the image has less fine texture than the training scans: zoomed, rotated or smoothed",
        lambda statistics, _: -statistics.texture[..., 0, :],
        min_margin=0.04,
    ),
    "roughened": Check(
        "the image has more fine texture than the training scans: zoomed, sharpened or noisy",
        lambda statistics, _: statistics.texture[..., 0, :],
        min_margin=0.02,
    ),
}
_BASIC_CHECKS = ("blank", "wide", "narrow", "small")
"""An image that fails one of these is not a scan, so its line artifacts are not reported."""
NATIVE_RESOLUTION_CHECKS = ("softened", "roughened")
"""Any resizing changes the finest texture, so these apply only to an image with the size of the training scans."""


class LineArtifactCheck(NamedTuple):
    """An upper limit on the peak response of one kind of line artifact.

    Attributes:
      cause: the message for a failure.
      min_margin: as in `Check`.
      default_limit: the limit for a model that stores none. It holds for any scanner.
      num_stddevs: replaces `DEFAULT_NUM_STDDEVS`.
    """

    cause: str
    min_margin: float
    default_limit: float = math.inf
    num_stddevs: float = DEFAULT_NUM_STDDEVS


LINE_ARTIFACT_CHECKS = {  # by artifact kind, the most basic first
    "repeat": LineArtifactCheck("stuck or repeated lines", min_margin=12, default_limit=80),
    # Only matters without fitted limits; with them, "unlike" is more sensitive.
    "dead": LineArtifactCheck("a dead line or band", min_margin=1, default_limit=0.85),
    "unlike": LineArtifactCheck("a dead or misplaced line or band", min_margin=0.04, default_limit=0.86),
    "gain": LineArtifactCheck("a line or band with a different gain", min_margin=0.06, default_limit=0.6),
    "cut": LineArtifactCheck("dropped or misplaced lines", min_margin=0.05),
    "jump": LineArtifactCheck("a line or band that differs from its surroundings", min_margin=0.2, default_limit=2.2),
    "edge": LineArtifactCheck("a patch or band with a hard edge", min_margin=1, default_limit=16),
    "streak": LineArtifactCheck("a uniform patch or a patch of repeated lines", min_margin=6),
    "rough": LineArtifactCheck("a patch of noise", min_margin=0.07),
    # The response to a hole on a dim object barely exceeds that of valid scans.
    "hole": LineArtifactCheck("a black patch", min_margin=0.2, num_stddevs=0),
}
_DAMAGE_CAUSE = "local damage, such as blur, a patch or dropped lines"
COLOUR_IMAGE_CAUSE = (
    "the image is in colour, but the model was trained on greyscale scans; save the scan without a colour map"
)


class CheckResults(NamedTuple):
    """The results of all checks on one image.

    Attributes:
      failed: a boolean scalar for each check that ran, by name.
      artifacts: the response map of each line artifact, by name.
      limit_ratios: the peak response of each checked line artifact, divided by its limit.
    """

    failed: dict[str, Array]
    artifacts: dict[str, LineArtifact]
    limit_ratios: dict[str, Array]


def format_failure_cause(results: CheckResults, resized_hw: tuple[int, ...], window_xyxy: Sequence[float]) -> str:
    """Returns why an image is invalid and where it is corrupt, or "" if it passed all checks.

    Args:
      results: computed on NumPy arrays.
      resized_hw: the size at which the image was checked.
      window_xyxy: the checked region of the source image. Positions in the message refer to the source image.
    """
    failed_names = [name for name, has_failed in results.failed.items() if has_failed]
    failed_checks = [name for name in failed_names if name in CHECKS]
    failed_artifacts = [name for name in failed_names if name in results.artifacts]
    causes = [CHECKS[failed_checks[0]].cause] if failed_checks else []
    if failed_artifacts and failed_names[0] not in _BASIC_CHECKS:
        # The strongest artifact determines the direction (rows or columns), and the most basic one in that direction
        # determines the description.
        direction = max(failed_artifacts, key=results.limit_ratios.__getitem__).partition("_")[2]
        names_in_direction = (f"{kind}_{direction}".rstrip("_") for kind in LINE_ARTIFACT_CHECKS)
        name = next(name for name in names_in_direction if name in failed_artifacts)
        peak_yx = results.artifacts[name].locate_peak_yx(resized_hw)
        causes.append(_format_local_cause(get_line_artifact_check(name).cause, peak_yx, window_xyxy))
    return "; ".join(causes)


def format_damage_cause(position_yx: Sequence[float], window_xyxy: Sequence[float]) -> str:
    """Returns the cause for damage that the damage network found at `position_yx`, in fractions of `window_xyxy`."""
    return _format_local_cause(_DAMAGE_CAUSE, position_yx, window_xyxy)


def _format_local_cause(description: str, position_yx: Sequence[float | None], window_xyxy: Sequence[float]) -> str:
    """Formats a corruption at `position_yx`, in fractions of `window_xyxy`. A coordinate of None is omitted."""
    left, top, right, bottom = window_xyxy
    position = ", ".join(
        f"{axis_name} {start + fraction * (end - start):.0f}"
        for axis_name, fraction, (start, end) in zip(
            ("row", "column"), position_yx, ((top, bottom), (left, right)), strict=True
        )
        if fraction is not None
    )
    return f"the image is corrupt near {position}: {description}"


def format_size_cause(image_hw: tuple[int, ...], accepted_sizes_hw: Sequence[tuple[int, int]]) -> str:
    """Returns the cause for an image whose size is not one of `accepted_sizes_hw`."""
    actual = "{}x{}".format(*image_hw)
    expected = " or ".join(f"{height}x{width}" for height, width in accepted_sizes_hw)
    return (
        f"the image is {actual} pixels (height x width), expected {expected}, so it was resized or lost lines "
        f"(if your software writes every scan at this size, pass --scan-size={actual})"
    )


def get_line_artifact_check(artifact_name: str) -> LineArtifactCheck:
    """Returns the check for a name from `find_line_artifacts`, such as "dead_rows"."""
    return LINE_ARTIFACT_CHECKS[artifact_name.partition("_")[0]]
