"""`predict_files`, the function behind `thz predict`.

This module does not import JAX, so that the output directory is opened before any slow or fallible step.
"""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from thz_jax.screening.options import DEFAULT_VIEWS_WITHIN_S, AnnotationFormat, Grouping, PredictOptions

if TYPE_CHECKING:
    from thz_jax.inference.model import Model


def predict_files(
    inputs: Sequence[str | os.PathLike[str]],
    output_directory: str | os.PathLike[str],
    model: str | os.PathLike[str] | None = None,
    *,
    people: Grouping | None = None,
    views: tuple[str, ...] | int | None = None,
    draw_on_scan: bool = False,
    annotation_format: AnnotationFormat | None = None,
    select_count: int | None = None,
    watch: bool = False,
    views_within_s: float | None = None,
    load_model: "Callable[[], Model] | None" = None,
) -> int:
    """Runs a model on image files, logs their verdicts, and writes the result files of `thz predict`.

    Example:
      >>> from thz_jax.api.prediction import predict_files
      >>> inconclusive_count = predict_files(["scans"], "results", "shipped_fast", people="names")

    Args:
      inputs: image files, and directories that are searched recursively.
      output_directory: receives verdicts.csv, detections.json, model.json and outlines/. The results of an earlier call
        are removed before the model is loaded, so a failed call leaves no stale verdicts.
      model: a run directory, a model file, "shipped" or "shipped_fast", as for `thz_jax.load`.
      people: also compute a verdict per person. "one": all inputs show one person. "folders": one person per directory.
        "names": the paths of a person's views differ only in the view name. A scan that repeats another is never clear.
      views: the names or the number of the views required for each person. Defaults to the model's. Implies
        `people="names"` if `people` is None. With `watch`, list the names in the order of acquisition.
      draw_on_scan: also draw the alarms on the scans themselves, which show bodies and faces.
      annotation_format: write the alarms as pre-annotations in this format to labels/, in place of outlines/.
      select_count: write only this many scans to labels/, with their images: those that are most useful to annotate.
        Requires `annotation_format`. The flag is `--select`.
      watch: process each new file in the input directories, until `KeyboardInterrupt`.
      views_within_s: with `watch` and reused file names, the maximum interval between one person's views. Defaults
        to 15.
      load_model: called in place of `thz_jax.load(model)`, for example to pass a threshold or to load plug-ins.

    Returns:
      The number of unreadable or unsuitable scans, plus the number of people with a missing view.

    Raises:
      InputError: if the options conflict, an input directory contains no image, or the model cannot be loaded.
    """
    if views and not people:
        people = "names"
    options = PredictOptions(
        inputs=[Path(path) for path in inputs],
        output_directory=Path(output_directory),
        model=None if model is None else os.fspath(model),
        people=people,
        draw_on_scan=draw_on_scan,
        annotation_format=annotation_format,
        select_count=select_count,
        watch=watch,
        views=views,
        views_within_s=views_within_s or DEFAULT_VIEWS_WITHIN_S,
    )
    with options.open_output_directory() as output:
        from thz_jax.inference.model import load
        from thz_jax.screening.batch import run_batch

        loaded_model = load_model() if load_model else load(options.model)
        if watch:
            from thz_jax.screening.watch.watcher import run_watch

            return run_watch(options, loaded_model, output)
        return run_batch(options, loaded_model, output)
