"""The detections and the verdict for one scan."""

import textwrap
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

import numpy as np
from PIL import Image

from tfds_thz.classes import get_display_names
from tfds_thz.files.atomic import format_json
from tfds_thz.scans.intensity import IntensityRule
from thz_jax.inference.drawing import draw_result
from thz_jax.inference.image_loading import read_scan
from thz_jax.metrics.detections import Detections
from thz_jax.metrics.operating_point import OperatingPoint

Verdict = Literal["ALARM", "UNREADABLE", "UNSUITABLE", "clear"]
VERDICTS_BY_SEVERITY: tuple[Verdict, ...] = ("ALARM", "UNREADABLE", "UNSUITABLE", "clear")
"""The most severe verdict comes first."""
ALARM, UNREADABLE, UNSUITABLE, CLEAR = VERDICTS_BY_SEVERITY
INCONCLUSIVE_VERDICTS = (UNREADABLE, UNSUITABLE)
_JSON_FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False, repr=False)
class ScanResult(Detections):
    """All detections in one scan, including those below the alarm threshold, and the scan's verdict.

    Attributes:
      boxes_xyxy: [N, 4] left, top, right and bottom in the scan's pixels, by descending score.
      scores: [N] from 0 to 1.
      labels: [N] indices into `classes`.
      classes: the model's class names.
      operating_point: the alarm threshold, with the error rates measured at it in calibration.
      intensity_rule: the rule by which the scan was normalized.
      path: the scan's file, if any.
      cause: why the scan cannot be clear, or "". It is also set if the scan raised an alarm.
      size_hw: the size of the scan, or None if it is unreadable.
      window_xyxy: the region that the network processed: the whole scan, unless a blank border was cropped.
      pixels: the decoded scan, uint8 [H, W]. `Model.detect` drops it when it reads multiple files.

    Example:
      result = thz_jax.load().detect("scan.png")
      if result.verdict != "clear":  # a scan without alarms may still be UNSUITABLE
          print(result.verdict, result.cause, result.alarms.names, result.alarms.boxes_xyxy)
    """

    classes: tuple[str, ...]
    operating_point: OperatingPoint
    intensity_rule: IntensityRule
    path: Path | None = None
    cause: str = ""
    size_hw: tuple[int, int] | None = None
    window_xyxy: tuple[int, int, int, int] = (0, 0, 0, 0)
    pixels: np.ndarray | None = field(default=None, kw_only=True)

    @property
    def threshold(self) -> float:
        """The minimum score of an alarm."""
        return self.operating_point.threshold

    @property
    def names(self) -> list[str]:
        """The class name of each box."""
        return [self.classes[label] for label in self.labels]

    @cached_property
    def alarms(self) -> Self:
        """The boxes that reach the threshold, after class-agnostic NMS, so that each object has one box."""
        alarms = self.take(self.scores >= self.threshold).class_agnostic_nms()
        return replace(self, boxes_xyxy=alarms.boxes_xyxy, scores=alarms.scores, labels=alarms.labels)

    @property
    def has_alarm(self) -> bool:
        """Whether any box reaches the threshold."""
        return bool((self.scores >= self.threshold).any())

    @property
    def verdict(self) -> Verdict:
        """The first that applies of "ALARM", "UNREADABLE", "UNSUITABLE" (see `cause`) and "clear"."""
        if self.has_alarm:
            return ALARM
        if self.size_hw is None:
            return UNREADABLE
        return UNSUITABLE if self.cause else CLEAR

    def format_detail(self, use_full_names: bool = False) -> str:
        """Formats the alarms and the cause as one line. With `use_full_names`, CK becomes "ceramic knife (CK)"."""
        alarms = self.alarms
        class_names = get_display_names(self.classes) if use_full_names else self.classes
        details = [
            f"{class_names[label]} {score:.2f} at {np.rint(box_xyxy).astype(int).tolist()}"
            for label, score, box_xyxy in zip(alarms.labels, alarms.scores, alarms.boxes_xyxy, strict=True)
        ]
        if self.cause:
            details.append(self.cause)
        return "; ".join(details)

    def plot(self, on_scan: bool = False) -> Image.Image:
        """Draws the alarms and returns the RGB image.

        Args:
          on_scan: draw on the scan itself. The default is a generic body outline that reveals nothing about the person.

        Example:
          result.plot().save("alarms.png")
        """
        pixels = read_scan(self.path, self.intensity_rule).pixels if self.pixels is None else self.pixels
        return draw_result(self, pixels, on_scan)

    def to_json(self) -> str:
        """Serializes the result, without its pixels, to JSON text.

        Example:
          for alarm in json.loads(result.to_json())["alarms"]:
              print(alarm["name"], alarm["label"], alarm["score"], alarm["box_xyxy"])
        """
        return format_json(
            {
                "format_version": _JSON_FORMAT_VERSION,
                "file": str(self.path) if self.path else None,
                "verdict": self.verdict,
                "cause": self.cause or None,
                "size_hw": self.size_hw,
                "operating_point": self.operating_point.model_dump(),
                "alarms": self.alarms._serialize_boxes(),
                "detections": self._serialize_boxes(),
            }
        )

    def _serialize_boxes(self) -> list[dict[str, object]]:
        return [
            {"name": name, "label": label, "score": score, "box_xyxy": box_xyxy}
            for name, label, score, box_xyxy in zip(
                self.names, self.labels.tolist(), self.scores.tolist(), self.boxes_xyxy.tolist(), strict=True
            )
        ]

    def __repr__(self) -> str:
        prefix = f"{self.path.name}: " if self.path else ""
        detail = textwrap.shorten(self.format_detail(), 90, placeholder=" ...")
        summary = f"{self.verdict} {detail}".rstrip()
        return f"<ScanResult {prefix}{summary}>"
