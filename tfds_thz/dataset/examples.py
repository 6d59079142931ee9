"""The TFDS features of a scan, and the conversion between a `ScanRecord` and a TFDS example."""

import dataclasses
import io
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from tfds_thz.migrations.prepared_datasets import upgrade_metadata, upgrade_scan_names
from tfds_thz.names import ScanName
from tfds_thz.records import ScanRecord, propagate_session_boxes


def build_features(classes: Sequence[str]) -> tfds.features.FeaturesDict:
    """Returns the feature specification of a dataset with these class names."""
    return tfds.features.FeaturesDict(
        {
            "image": tfds.features.Image(shape=(None, None, 1), encoding_format="png"),
            "id": tfds.features.Text(),
            "fingerprint": tfds.features.Text(),
            "subject": tfds.features.Text(),
            "view": tfds.features.Text(),
            "height": np.int32,
            "width": np.int32,
            "person_xyxy": tfds.features.Tensor(shape=(4,), dtype=np.float32),
            "objects": tfds.features.Sequence(
                {
                    "label": tfds.features.ClassLabel(names=list(classes)),
                    "bbox": tfds.features.BBoxFeature(),
                    "box_xyxy": tfds.features.Tensor(shape=(4,), dtype=np.float32),
                    "difficult": np.bool_,
                }
            ),
        }
    )


def record_to_example(record: ScanRecord, png: bytes) -> dict[str, Any]:
    """Returns the example that TFDS encodes for a scan, given its pixels as a greyscale PNG."""
    height, width = record.size_hw
    relative_boxes_yxyx = (record.boxes_xyxy[:, [1, 0, 3, 2]] / [height, width, height, width]).clip(0, 1)
    return {
        "image": io.BytesIO(png),
        "id": record.id,
        "fingerprint": record.fingerprint,
        "subject": record.name.subject,
        "view": record.name.view,
        "height": height,
        "width": width,
        "person_xyxy": np.zeros(4, np.float32) if record.person_xyxy is None else record.person_xyxy,
        "objects": {
            "label": record.labels.tolist(),
            "bbox": [tfds.features.BBox(*box) for box in relative_boxes_yxyx.tolist()],
            "box_xyxy": record.boxes_xyxy,
            "difficult": record.difficult,
        },
    }


def copy_example(example: Mapping[str, Any]) -> dict[str, Any]:
    """Converts an example from `open_encoded_splits` to the form that TFDS encodes."""
    return record_to_example(_example_to_record(example), example["image"])


def open_encoded_splits(builder: tfds.core.DatasetBuilder) -> dict[str, Any]:
    """Returns a random-access data source for each prepared split, whose `image` feature is PNG bytes."""
    return dict(builder.as_data_source(decoders={"image": tfds.decode.SkipDecoding()}))


def build_name_metadata(records: Sequence[ScanRecord], unlisted_records: Sequence[ScanRecord]) -> dict[str, Any]:
    """Returns the dataset metadata that `examples_to_records` needs in addition to the features.

    Args:
      records: all scans of the source.
      unlisted_records: the scans that are in no split, and therefore have no example.
    """
    return {
        "names": {record.id: dataclasses.asdict(record.name) for record in records if record.explicit_name},
        "boxed_sessions": sorted({record.name.session for record in unlisted_records if len(record.labels)}),
    }


def examples_to_records(
    splits: Mapping[str, Iterable[Mapping[str, Any]]], metadata: Mapping[str, Any]
) -> dict[str, list[ScanRecord]]:
    """Reads the records of a prepared dataset.

    Args:
      splits: the examples of all splits. `session_has_box` depends on views in other splits.
      metadata: the dataset's metadata, from this or an earlier release.

    Returns:
      The records of each split, in example order.
    """
    records_by_split = {split: list(map(_example_to_record, examples)) for split, examples in splits.items()}
    records = list(chain.from_iterable(records_by_split.values()))

    metadata = upgrade_metadata(metadata)
    name_fields_by_id = upgrade_scan_names(
        metadata, {record.id: (record.name.subject, record.name.view) for record in records}
    )
    named_records = [
        dataclasses.replace(record, explicit_name=_deserialize_name(name_fields_by_id.get(record.id)))
        for record in records
    ]
    complete_records = iter(propagate_session_boxes(named_records, metadata["boxed_sessions"]))
    return {split: list(islice(complete_records, len(records))) for split, records in records_by_split.items()}


def _deserialize_name(fields: Mapping[str, Any] | None) -> ScanName | None:
    if not fields:
        return None
    # JSON stores tuples as lists.
    tuple_fields: dict[str, Any] = {"items": tuple(map(tuple, fields["items"])), "places": tuple(fields["places"])}
    return ScanName(**{**fields, **tuple_fields})


def _example_to_record(example: Mapping[str, Any]) -> ScanRecord:
    """Returns a record whose name has only the subject and view. The other fields are not features."""
    objects = example["objects"]
    return ScanRecord(
        id=example["id"].decode(),
        size_hw=(int(example["height"]), int(example["width"])),
        fingerprint=example["fingerprint"].decode(),
        boxes_xyxy=np.asarray(objects["box_xyxy"], np.float32).reshape(-1, 4),
        labels=np.asarray(objects["label"], np.int64),
        difficult=np.asarray(objects["difficult"], bool),
        person_xyxy=example["person_xyxy"] if example["person_xyxy"].any() else None,
        explicit_name=ScanName(subject=example["subject"].decode(), view=example["view"].decode()),
    )
