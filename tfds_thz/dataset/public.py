"""Recognizes the public dataset by its content, wherever its files are."""

from tfds_thz.classes import CLASSES
from tfds_thz.files.sources import compute_digest
from tfds_thz.source import Catalog

_PUBLIC_DATASET_DIGEST = "ee6aeebf22faae98"


def is_public_dataset(catalog: Catalog) -> bool:
    """Returns True if `catalog` has the public scans and annotations, with the papers' split or with no split lists.

    A copy with corrected annotations, another split or a people table is the user's own dataset.
    """
    return (
        catalog.classes == CLASSES
        and catalog.split_kind in ("papers", "generated")
        and compute_catalog_digest(catalog) == _PUBLIC_DATASET_DIGEST
    )


def compute_catalog_digest(catalog: Catalog) -> str:
    """Returns a hash of the ids, pixels, annotations and explicit names of all scans."""
    return compute_digest(
        *(
            f"{record.id} {record.fingerprint} {record.boxes_xyxy.tolist()} {record.labels.tolist()} "
            f"{record.difficult.tolist()} {record.explicit_name}"
            for record in catalog.records
        )
    )
