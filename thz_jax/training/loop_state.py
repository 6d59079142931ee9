"""The planned step counts of a run, and its current position in the training loop.

A run consists of phases. Round 0 is stage one, the training before mining, and each later round is a mining round.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict

from thz_jax.data.sampling import CropSample
from thz_jax.migrations.run import RUN_FORMAT_VERSION, upgrade_loop_state
from thz_jax.training.hem import count_hard_scans
from thz_jax.training.settings import Settings

Task = Literal["train", "validate", "mine", "finish"]

_STORED_KEYS = {
    "loss_terms": "parts",
    "scan_indices": "scans",
    "inherited_fingerprints": "seen_before",
    "uses_empty_scans_only": "knows_carriers",
}
"""The fields whose key in a checkpoint's record differs from their name. All other field names are stored keys."""
_RECORD_CONFIG = ConfigDict(
    alias_generator=lambda name: _STORED_KEYS.get(name, name), validate_by_name=True, serialize_by_alias=True
)


@dataclass(frozen=True)
class StepSchedule:
    """The number of steps in each phase of a run whose train split has `scan_count` scans."""

    settings: Settings
    scan_count: int

    @property
    def round_count(self) -> int:
        """The maximum number of mining rounds."""
        return 0 if self.settings.hem.mode == "off" else self.settings.hem.rounds

    @property
    def total_steps(self) -> int:
        """The number of steps if no phase stops early."""
        return self.count_steps(0) + self.count_steps_after(0)

    def count_steps_per_epoch(self, round_number: int) -> int:
        hem = self.settings.hem
        epoch_size = self.scan_count
        if round_number > 0 and hem.mode in ("add", "control"):
            epoch_size += count_hard_scans(self.scan_count, hem.ratio)
        return math.ceil(epoch_size / self.settings.train.batch_size)

    def count_steps(self, round_number: int) -> int:
        """Returns the maximum number of steps in one phase."""
        train = self.settings.train
        epoch_count = self.settings.hem.loops if round_number > 0 else train.epochs
        step_count = self.count_steps_per_epoch(round_number) * epoch_count
        return min(step_count, train.max_steps) if train.max_steps else step_count

    def count_steps_after(self, round_number: int) -> int:
        """Returns the maximum number of steps in all phases after `round_number`."""
        return sum(self.count_steps(later_round) for later_round in range(round_number + 1, self.round_count + 1))

    def get_next_validation_step(self, round_number: int, phase_step: int) -> int:
        """Returns the first validation step after `phase_step`. Both are relative to the start of the phase."""
        interval = self.count_steps_per_epoch(round_number) * self.settings.train.validate_every
        return min(self.count_steps(round_number), (phase_step // interval + 1) * interval)


class HistoryRow(BaseModel):
    """One row of `history.csv`."""

    model_config = _RECORD_CONFIG

    step: int
    round: int
    epoch: float
    """Relative to the start of the phase."""
    loss: float
    """The mean total loss since the previous row."""
    loss_terms: dict[str, float]
    """The mean of each term of `loss`."""
    learning_rate: float
    val_map: float | None = None

    def to_columns(self) -> dict[str, float]:
        """Returns the values by their column in `history.csv`. `val_map` is omitted unless the step was validated."""
        fields = self.model_dump(exclude={"loss_terms"}, exclude_none=True)
        return fields | {f"loss_{name}": value for name, value in self.loss_terms.items()}


class LoopState(BaseModel):
    """The host-side state of the training loop. Together with `TrainState`, it is sufficient to resume a run."""

    model_config = _RECORD_CONFIG

    format_version: int = RUN_FORMAT_VERSION
    next_task: Task = "train"
    step: int = 0
    round: int = 0
    phase_start: int = 0
    """The step at which the current phase started."""
    scan_indices: list[int]
    """The training set of the current phase, as indices into the train split."""
    regions: list[CropSample] = []
    """The hard regions of the current phase."""
    mean_losses: list[float] = []
    """The mean loss on the train split at each ranking pass."""
    best_map: float = -1.0
    validations_since_best: int = 0
    unlogged_losses: list[dict[str, float]] = []
    """The loss terms of each step since the last history row."""
    history: list[HistoryRow] = []
    inherited_fingerprints: list[str] = []
    """Fingerprints of the training scans of `train.init_from` and `train.teacher`."""
    is_teacher_dropped: bool = False
    """Whether the run fine-tunes without the shipped `train.teacher`. It stays so if a later release's would match."""
    new_outputs: dict[str, list[int]] = {}
    """In fine-tuning, the output columns that use the unreduced learning rate, by parameter path."""
    uses_empty_scans_only: bool = True
    """Whether backgrounds and mined false alarms come only from scans of subjects who carry nothing."""

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        """Parses a checkpoint's JSON record of any format version."""
        return cls.model_validate(upgrade_loop_state(record))

    @property
    def phase_step(self) -> int:
        """The number of steps since the start of the current phase."""
        return self.step - self.phase_start
