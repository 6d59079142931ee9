"""Parses `detections.json`, a COCO result list. In the files that this package writes, the image ids are scan ids."""

import codecs
from collections import defaultdict
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from tfds_thz.errors import InputError
from thz_jax.metrics.detections import Detections
from thz_jax.structures.schema import format_validation_error

DETECTIONS_FILE = "detections.json"
ImageId = str | int
_SideLength = Annotated[float, Field(ge=0)]


class _CocoResult(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)
    image_id: ImageId
    category_id: Annotated[int, Field(gt=-(2**31), lt=2**31)]
    bbox: tuple[float, float, _SideLength, _SideLength]
    score: float

    @property
    def box_xyxy(self) -> tuple[float, float, float, float]:
        x, y, width, height = self.bbox
        return x, y, x + width, y + height


def read_raw_detections(path: Path) -> dict[ImageId, Detections]:
    """Reads a COCO result list without interpreting its ids, which `id_mapping.read_detections` does.

    Returns:
      The detections by the file's own image ids, with the file's category ids as their labels.

    Raises:
      InputError: if the file is not a valid COCO result list.
    """
    try:
        entries = TypeAdapter(list[_CocoResult]).validate_json(path.read_bytes().removeprefix(codecs.BOM_UTF8))
    except ValidationError as error:
        raise InputError(
            f"{path} is not a valid COCO result list (entry indices start at 0):{format_validation_error(error)}"
        ) from None
    entries_by_id = defaultdict(list)
    for entry in entries:
        entries_by_id[entry.image_id].append(entry)
    return {
        image_id: Detections.from_unsorted(
            boxes_xyxy=[entry.box_xyxy for entry in image_entries],
            scores=[entry.score for entry in image_entries],
            labels=[entry.category_id for entry in image_entries],
        )
        for image_id, image_entries in entries_by_id.items()
    }
