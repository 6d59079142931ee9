"""Upgrades the files of a run directory to the current format: `config.json`, `run.json` and checkpoint records."""

from typing import Any

from thz_jax.migrations.detector_settings import upgrade_detector_settings

RUN_FORMAT_VERSION = 6

PINNED_RULE_FIELDS = {
    "data": {"intensity_rule", "split_rule", "resized_labels"},
    "train": {"full_rate_objects", "fine_tuning_rule"},
    "hem": {"start_rule"},
}
"""Config fields whose defaults differ between releases. A resumed run keeps the values that it started with."""

_FIELDS_ADDED_BY_VERSION: dict[int, dict[str, dict[str, Any]]] = {
    2: {"augment": {"mosaic": 0.0}, "train": {"stored_kernels": "float32", "profile_steps": 0}},
    3: {
        "data": {"intensity_rule": 1, "split_rule": 1, "people": "", "resized_labels": "keep"},
        "augment": {"graft": 0.0, "shade": 0.0, "sharpen": 0.0, "transforms": ()},
        "train": {"teacher": ""},
        "hem": {"ranking": {"kind": "loss"}, "sample": 1.0},
    },
    4: {"augment": {"balance": 0.0}, "train": {"average_span": 0.1, "keep": "best", "full_rate_objects": 1000}},
    5: {"augment": {"faulty_lines": 0.0}, "hem": {"start_rule": 1}},
    6: {"data": {"holdout_fold": None}, "train": {"interpolation": (0.0, 0.5, 1.0), "fine_tuning_rule": 2}},
}
"""The config fields that each format version added, with the values that reproduce the behaviour of older runs."""


def upgrade_config(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the contents of a run's `config.json` in the current format, without the `format_version` key."""
    config = dict(config)
    # Formats 1 and 2 store no version. They differ in `train.stored_kernels`.
    inferred_version = 2 if "stored_kernels" in config["train"] else 1
    version = config.pop("format_version", inferred_version)
    for added_in_version, groups in _FIELDS_ADDED_BY_VERSION.items():
        if version < added_in_version:
            config |= {group: added_fields | config[group] for group, added_fields in groups.items()}
    # Before format 4, fine-tuning did not reduce the learning rate, which is what `full_rate_objects=0` means. Only
    # fine-tuning reads the field, so other runs get the default and still match their config file.
    if version < 4 and config["train"]["init_from"]:
        config["train"] |= {"full_rate_objects": 0}
    # Before format 6, fine-tuning always returned the tuned weights.
    if version < 6 and config["train"]["init_from"]:
        config["train"] |= {"fine_tuning_rule": 1}
    return config | {"model": upgrade_detector_settings(config["model"], version)}


def upgrade_run_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """Returns the contents of `run.json` in the current format. A missing `format_version` becomes 0."""
    return metadata | {"format_version": metadata.get("format_version", 0)}


def upgrade_loop_state(record: dict[str, Any]) -> dict[str, Any]:
    """Returns a checkpoint's JSON record in the current format."""
    # Before format 5, any scan without annotations could be a background or a source of mined false alarms, and
    # fine-tuning used one learning rate for all output columns.
    record = {"knows_carriers": False, "new_outputs": {}, **record}
    if "format_version" in record:
        return record
    # Formats 1 and 2 store no version, and the total loss instead of its terms.
    return record | {
        "history": [row | {"parts": {}} for row in record["history"]],
        "unlogged_losses": [{"loss": loss} for loss in record["unlogged_losses"]],
    }
