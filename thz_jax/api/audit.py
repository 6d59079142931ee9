"""Finds likely annotation errors in a dataset, for `thz_jax.audit_labels` and `thz audit`.

This module does not import JAX, so that auditing against a detections file does not load it.
"""

import contextlib
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tfds_thz.errors import InputError
from tfds_thz.files.output import OutputDirectory
from tfds_thz.files.remote import AnyPath
from tfds_thz.files.sources import SourcePaths, list_source_paths
from tfds_thz.records import Box
from thz_jax.api.evaluation import check_gallery_has_output
from thz_jax.evaluation.audit import AuditResult, audit_with_file, audit_with_model
from thz_jax.evaluation.eval_dataset import load_eval_dataset
from thz_jax.evaluation.id_mapping import CategoryIdScheme, IdSchemes, ImageIdScheme
from thz_jax.metrics.label_errors import IssueType, LabelIssue
from thz_jax.report.audit import AUDIT_FILES, save_audit_report
from thz_jax.report.results import open_results_directory

if TYPE_CHECKING:
    from thz_jax.devices.precision import Precision
    from thz_jax.inference.model import Model


@dataclass(frozen=True)
class AuditIssue:
    """A likely annotation error, which is one row of audit.csv. Boxes are in the scan's pixels."""

    image_id: str
    split: str
    issue_type: IssueType
    """The `fault` column."""
    issue_score: float
    """The `suspicion` column, in [0, 1]. From 0.5 the evidence is strong."""
    trained_on: bool | None
    """Whether the detector was trained on this scan. None if a detections file does not tell."""
    class_name: str | None
    """Of the flagged annotation. None, like `box_xyxy`, if the issue concerns no existing annotation."""
    box_xyxy: Box | None
    suggested_class_name: str | None
    """Of the suggested correction. None, like the next two fields, if there is none."""
    suggested_box_xyxy: Box | None
    suggested_score: float | None
    duplicate_of: str | None
    """For a "duplicate scan", the id of the scan with the same pixels in an earlier split."""


@dataclass(frozen=True)
class AuditReport:
    """The result of `audit_labels`."""

    issues: list[AuditIssue]
    """By descending `issue_score`."""
    scan_count: int
    """The number of audited scans."""
    summary: str = field(repr=False)
    """The text that `thz audit` prints. Empty if `out` was not given."""


def audit_labels(
    source: SourcePaths = "",
    split: str | None = None,
    *,
    model: "Model | AnyPath | None" = None,
    detections: AnyPath | None = None,
    out: AnyPath | None = None,
    gallery: bool = False,
    fast: bool = False,
    precision: "Precision" = "auto",
    scan_size_hw: tuple[int, int] | None = None,
    image_ids: ImageIdScheme | None = None,
    category_ids: CategoryIdScheme | None = None,
    **data: Any,
) -> AuditReport:
    """Ranks likely annotation errors by comparing the annotations with a detector's boxes. It modifies no annotation.

    It finds missing, spurious, misplaced and misclassified boxes, scans that occur in two splits, and annotations that
    contradict the metadata on what a person carried.

    Example:
      report = thz_jax.audit_labels("my_scans", model="runs/compact", out="audit")
      for issue in report.issues[:10]:
          print(issue.image_id, issue.issue_type, round(issue.issue_score, 2))

    Args:
      source: a directory or zip file of annotated scans, or a list of them. By default the public dataset.
      split: "train", "val" or "test". By default all are audited.
      model: a loaded `Model`, or anything that `thz_jax.load` accepts. By default the shipped model.
      detections: a COCO result file to use instead of a model. The out-of-fold detections that cross-validation writes
        are best, because a model has learned the errors in its own training scans.
      out: a directory for audit.html, audit.csv and the tables. None writes nothing.
      gallery: whether to also write gallery.html, which shows the scans. Requires `out`.
      fast: as for `thz_jax.load`. It does not affect a loaded `Model`.
      precision: as for `thz_jax.load`. It does not affect a loaded `Model`.
      scan_size_hw: as for `thz_jax.load`. It does not affect a loaded `Model`.
      image_ids: how the image ids in `detections` map to scans, as `--image-ids`. By default it is inferred.
      category_ids: how its category ids map to classes, as `--category-ids`. By default it is inferred.
      **data: further fields of the config's `data` group. The classes default to the model's.

    Returns:
      The issues, by descending score.

    Raises:
      InputError: if an argument or an input file is invalid, or both `model` and `detections` are given.
    """
    if model is not None and detections is not None:
        raise InputError(f"model and detections are mutually exclusive, got {model=} and {detections=}")
    check_gallery_has_output(gallery, out)
    detections_path = None if detections is None else Path(detections).expanduser()
    model_path = model if model is None or isinstance(model, str | os.PathLike) else model.path
    input_paths = [*list_source_paths(source), data.get("people"), model_path]
    # Inheriting the model's held-out subjects would exclude some scans from every split.
    data_overrides = {"source": source, "holdout_subjects": (), **data}

    with contextlib.ExitStack() as stack:
        output: OutputDirectory | None = None
        if out is not None:
            directory = Path(out).expanduser()
            output = stack.enter_context(
                open_results_directory(directory, input_paths, gallery, detections_path, "audit", AUDIT_FILES)
            )
        if detections_path:
            dataset = load_eval_dataset([], data_overrides)
            result = audit_with_file(detections_path, dataset, split, IdSchemes(image_ids, category_ids))
        else:
            from thz_jax.inference.model import Model, load  # imports JAX

            if isinstance(model, Model):
                loaded_model = model
            else:
                loaded_model = load(model, fast=fast, precision=precision, scan_size_hw=scan_size_hw)
            dataset = load_eval_dataset([loaded_model.card], data_overrides)
            result = audit_with_model(loaded_model, dataset, split)
        return AuditReport(
            issues=[_convert_issue(result, issue) for issue in result.issues],
            scan_count=len(result.records),
            summary=save_audit_report(output, result, gallery) if output else "",
        )


def _convert_issue(result: AuditResult, issue: LabelIssue) -> AuditIssue:
    classes = result.dataset.classes
    record = issue.record
    index = issue.annotation_index
    suggestion = issue.suggestion
    return AuditIssue(
        image_id=record.id,
        split=result.split_by_id[record.id],
        issue_type=issue.issue_type,
        issue_score=float(issue.issue_score),
        trained_on=result.was_trained_on(record),
        class_name=None if index is None else classes[record.labels[index]],
        box_xyxy=None if index is None else _convert_box(record.boxes_xyxy[index]),
        suggested_class_name=classes[suggestion.label] if suggestion else None,
        suggested_box_xyxy=_convert_box(suggestion.box_xyxy) if suggestion else None,
        suggested_score=float(suggestion.score) if suggestion else None,
        duplicate_of=issue.duplicate_of.id if issue.duplicate_of else None,
    )


def _convert_box(box_xyxy: np.ndarray) -> Box:
    left, top, right, bottom = box_xyxy.tolist()
    return left, top, right, bottom
