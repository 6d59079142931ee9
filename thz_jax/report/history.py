"""The training history that a run directory stores, and its section of the report."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from tfds_thz.files.csv_io import read_csv
from thz_jax.report import charts
from thz_jax.report.page import Figure, Section

_LOSS_TERM_PREFIX = "loss_"


@dataclass(frozen=True)
class RunHistory:
    rows: list[dict[str, str]] = field(default_factory=list)
    """The rows of history.csv."""
    rankings: list[list[dict[str, str]]] = field(default_factory=list)
    """The rows of each mining round's CSV file, in descending order of loss."""

    @classmethod
    def from_run_directory(cls, run_directory: Path | None) -> Self:
        """Reads the history of a run. It is empty if `run_directory` is None or has no history.csv."""
        if run_directory is None or not (run_directory / "history.csv").is_file():
            return cls()
        rankings = [read_csv(path) for path in sorted(run_directory.glob("hem/round_*.csv"))]
        return cls(rows=read_csv(run_directory / "history.csv"), rankings=rankings)

    def get_series(self, column: str) -> tuple[list[int], list[float]]:
        """Returns the steps at which `column` has a value, and those values."""
        rows = [row for row in self.rows if row.get(column)]
        return [int(row["step"]) for row in rows], [float(row[column]) for row in rows]

    def get_loss_terms(self) -> dict[str, tuple[list[int], list[float]]]:
        """Returns the steps and values of each term of the loss that the history has values for."""
        terms = {}
        for column in self.rows[0]:
            if column.startswith(_LOSS_TERM_PREFIX):
                steps, values = self.get_series(column)
                if steps:
                    terms[column.removeprefix(_LOSS_TERM_PREFIX)] = steps, values
        return terms

    def get_round_start_steps(self) -> dict[int, int]:
        """Returns the step at which each mining round started, by round number."""
        end_steps = {int(row["round"]): int(row["step"]) for row in self.rows}
        return {number: end_steps[number - 1] for number in end_steps if number - 1 in end_steps}


def build_training_section(history: RunHistory) -> Section:
    """Returns the section with the loss and val mAP curves. `history` must have rows."""
    round_start_steps = history.get_round_start_steps()
    losses = {"total loss": history.get_series("loss"), **history.get_loss_terms()}
    val_steps, val_maps = history.get_series("val_map")
    val_map_percent = {"": (val_steps, [100 * value for value in val_maps])}
    figures = [
        Figure("loss", charts.plot_training_curves(losses, "loss", round_start_steps), "Training loss."),
        Figure(
            "val_map",
            charts.plot_training_curves(val_map_percent, "mAP, %", round_start_steps),
            "mAP on the val split, without test-time augmentation.",
        ),
    ]
    paragraphs = []
    if round_start_steps:
        paragraphs.append(
            "A dotted line marks the start of a round of hard example mining, which oversamples the scans with the "
            "highest loss."
        )
    return Section("Training", paragraphs, figures=figures)
