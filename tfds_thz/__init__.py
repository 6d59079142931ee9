"""Annotated terahertz body scans as the TFDS dataset `thz`.

Importing this package registers the dataset: immediately if TFDS is already imported, otherwise when TFDS is imported.
The package does not import TFDS itself, so a program that only decodes scans avoids that import time.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any

import wrapt

from tfds_thz.classes import CLASSES
from tfds_thz.errors import InputError

if TYPE_CHECKING:
    from tfds_thz.dataset.builder import Thz

__all__ = ["CLASSES", "InputError", "Thz"]

_BUILDER_MODULE = "tfds_thz.dataset.builder"


def __getattr__(name: str) -> Any:
    if name == "Thz":
        return importlib.import_module(_BUILDER_MODULE).Thz
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _register_dataset(_tfds_module: ModuleType) -> None:
    """Registers `thz` with TFDS, which happens as a side effect of defining the builder class."""
    importlib.import_module(_BUILDER_MODULE)


wrapt.register_post_import_hook(_register_dataset, "tensorflow_datasets")
