"""Detects objects concealed under clothing in active terahertz body scans.

`load` and `fit` return a `Model`, which detects, evaluates, calibrates and exports. Invalid input raises `InputError`.
Progress and reports go to the logger "thz_jax".

Example:
  import thz_jax

  result = thz_jax.load().detect("scan.png")
  print(result.verdict, result.alarms.names)
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tfds_thz.errors import InputError
    from thz_jax.api.audit import audit_labels
    from thz_jax.api.comparison import compare_models
    from thz_jax.api.crossval import cross_validate
    from thz_jax.api.ensemble import combine_models
    from thz_jax.api.serving import start_service
    from thz_jax.api.sweep import run_sweep
    from thz_jax.api.training import fit
    from thz_jax.inference.model import Model, load
    from thz_jax.inference.result import ScanResult

    __version__: str

__all__ = [
    "InputError",
    "Model",
    "ScanResult",
    "__version__",
    "audit_labels",
    "combine_models",
    "compare_models",
    "cross_validate",
    "fit",
    "load",
    "run_sweep",
    "start_service",
]
_MODULE_BY_EXPORT = {
    "InputError": "tfds_thz.errors",
    "Model": "thz_jax.inference.model",
    "ScanResult": "thz_jax.inference.result",
    "audit_labels": "thz_jax.api.audit",
    "combine_models": "thz_jax.api.ensemble",
    "compare_models": "thz_jax.api.comparison",
    "cross_validate": "thz_jax.api.crossval",
    "fit": "thz_jax.api.training",
    "load": "thz_jax.inference.model",
    "run_sweep": "thz_jax.api.sweep",
    "start_service": "thz_jax.api.serving",
}


def __getattr__(name: str) -> Any:
    # The exports are imported lazily, so that `--help` does not wait for JAX to load.
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("thz-jax")
    if name in _MODULE_BY_EXPORT:
        return getattr(importlib.import_module(_MODULE_BY_EXPORT[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
