"""Builds ground-truth documents in COCO format."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tfds_thz.records import AnnotatedObject, ScanRecord


class CocoImage(NamedTuple):
    """One image of a COCO document, with its objects."""

    fields: Mapping[str, Any]
    """The keys of its entry in `images`, other than the size. Must contain "id"."""
    size_hw: tuple[int, int]
    objects: Sequence[AnnotatedObject]


def build_coco_ground_truth(
    records: Sequence[ScanRecord], classes: Sequence[str], image_fields: Mapping[str, Mapping[str, Any]] | None = None
) -> dict[str, Any]:
    """Returns a COCO document whose image ids are the ids of `records`.

    Args:
      records: the scans.
      classes: the class names in label order.
      image_fields: additional keys for the entries of `images`, by scan id.
    """
    image_fields = image_fields or {}
    images = [
        CocoImage({"id": record.id, **image_fields.get(record.id, {})}, record.size_hw, record.objects)
        for record in records
    ]
    return build_coco_document(images, classes)


def build_coco_document(images: Iterable[CocoImage], class_names: Sequence[str]) -> dict[str, Any]:
    """Returns a COCO document in which a category id is the label plus 1.

    A difficult object becomes a crowd region, which COCO evaluation ignores.
    """
    image_entries = []
    annotations: list[dict[str, Any]] = []
    for image in images:
        height, width = image.size_hw
        image_entries.append({"id": image.fields["id"], "height": height, "width": width, **image.fields})
        for label, (x1, y1, x2, y2), difficult in image.objects:
            annotations.append(
                {
                    "id": len(annotations) + 1,  # pycocotools interprets id 0 as "not matched"
                    "image_id": image.fields["id"],
                    "category_id": label + 1,
                    "bbox": [x1, y1, x2 - x1, y2 - y1],
                    "area": (x2 - x1) * (y2 - y1),
                    "iscrowd": int(difficult),
                }
            )
    categories = [{"id": label + 1, "name": name} for label, name in enumerate(class_names)]
    return {"info": {}, "images": image_entries, "annotations": annotations, "categories": categories}
