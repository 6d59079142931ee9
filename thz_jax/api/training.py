"""The training API."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from ml_collections import ConfigDict

from tfds_thz.errors import InputError
from tfds_thz.files.remote import as_path
from thz_jax.config import load_config, resolve_settings
from thz_jax.inference.model import Model, load


def fit(
    config: str | os.PathLike[str] | ConfigDict,
    workdir: str | os.PathLike[str],
    overrides: Mapping[str, object] | None = None,
    *,
    callbacks: Sequence[Callable[[dict[str, float]], object]] = (),
) -> Model:
    """Trains a detector, or resumes the run in `workdir`, and returns the calibrated model.

    Progress and the final metrics are logged at level INFO. To hide them and the progress bar, call
    `logging.getLogger("thz_jax").setLevel(logging.WARNING)`.

    No signal handler is installed. After a `KeyboardInterrupt`, the same call resumes from the last checkpoint, which
    is saved after each validation and every `train.checkpoint_minutes`.

    Args:
      config: the name of a bundled config such as "compact", the path of a config file or of a run's `config.json`,
        or a `ConfigDict`.
      workdir: the run directory, local or `gs://...`. It receives the model file, checkpoints and evaluation results.
      overrides: config values by dotted field name. Strings are parsed as on the command line.
      callbacks: each is called with every new row of `history.csv`, as a dict of numbers by column. Only the rows of
        validated steps have "val_map". An exception in a callback stops the run, which can then be resumed.

    Returns:
      The trained model, as `thz_jax.load(workdir)` returns it.

    Raises:
      InputError: if the config or the data is invalid, or `workdir` contains a run with a different config or data.

    Example:
      >>> model = thz_jax.fit("compact", "runs/mine", {"data.source": "my_scans", "train.epochs": 20})
      >>> result = model.detect("scan.png")
    """
    train_model(config, workdir, overrides, callbacks=callbacks)
    return load(as_path(workdir))


def train_model(
    config: str | os.PathLike[str] | ConfigDict,
    workdir: str | os.PathLike[str],
    overrides: Mapping[str, object] | None = None,
    *,
    gallery: bool = False,
    callbacks: Sequence[Callable[[dict[str, float]], object]] = (),
) -> None:
    """Trains as `fit` does, without loading the model: in a distributed job only process 0 has the model file.

    Args:
      config: see `fit`.
      workdir: see `fit`.
      overrides: see `fit`.
      gallery: also write `gallery.html` for each evaluated split.
      callbacks: see `fit`. Only process 0 calls them.
    """
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise InputError(f"callbacks must be a list of functions, such as [print], got {callbacks!r}")
    config_dict = config if isinstance(config, ConfigDict) else load_config(os.fspath(config))
    settings = resolve_settings(config_dict, overrides)

    # TFDS and Orbax take seconds to import, so an invalid config is reported first.
    from thz_jax.experiments.run import run_experiment

    run_experiment(settings, workdir, gallery, callbacks=callbacks)


def get_default_workdir(config: str | os.PathLike[str]) -> Path:
    """Returns the directory of the run if `config` is a run's `config.json`, otherwise `runs/<config name>`."""
    config_path = as_path(config)
    if config_path.suffix == ".json" and config_path.with_name("run.json").exists():
        return config_path.parent
    return Path("runs", config_path.stem)
