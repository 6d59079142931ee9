"""The criterion by which hard example mining ranks scans."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import BeforeValidator, SerializeAsAny

from tfds_thz.records import ScanRecord
from thz_jax.metrics.detections import Detections
from thz_jax.structures.plugins import Plugin


class Ranking(Plugin):
    """Base class of mining criteria. A subclass declares a unique `kind` and overrides `hardness`.

    Example:
      >>> class ObjectCountRanking(Ranking):
      ...     kind: Literal["object_count"] = "object_count"
      ...
      ...     def hardness(self, record, losses, detections):
      ...         return len(record.labels)
    """

    family = "ranking"

    def hardness(self, record: ScanRecord, losses: Mapping[str, float], detections: Detections, /) -> float:
        """Returns the difficulty of one training scan. The scans with the highest values are mined.

        Args:
          record: the scan's annotations: `boxes_xyxy` [N, 4] in scan pixels, and `labels` [N].
          losses: the scan's loss terms by name, computed in inference mode.
          detections: the model's output without TTA: `boxes_xyxy` [D, 4] in scan pixels, `scores` [D] and `labels` [D].
        """
        raise NotImplementedError


class LossRanking(Ranking):
    """Ranks scans by their total loss, as in the mining paper."""

    kind: Literal["loss"] = "loss"

    def hardness(self, record: ScanRecord, losses: Mapping[str, float], detections: Detections, /) -> float:
        return sum(losses.values())


AnyRanking = Annotated[SerializeAsAny[Ranking], BeforeValidator(Ranking.resolve_kind)]
