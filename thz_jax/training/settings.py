"""The schema of a config: every field's type, range and default. docs/configs.md is the reference."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from tfds_thz.errors import InputError
from tfds_thz.files.atomic import parse_json, write_json
from thz_jax.data.augment_settings import AugmentSettings
from thz_jax.data.settings import DataSettings
from thz_jax.detectors import ModelSettings
from thz_jax.devices.precision import Precision
from thz_jax.migrations.run import RUN_FORMAT_VERSION, upgrade_config
from thz_jax.structures.schema import Fraction, Schema, StoredType, format_validation_error
from thz_jax.training.ranking import AnyRanking, LossRanking

_MIN_FINE_TUNING_LEARNING_RATE = 1e-4


def _wrap_number(value: Any) -> Any:
    return (value,) if isinstance(value, int | float) else value


class TrainSettings(Schema):
    """The `train` group: optimization, initialization and checkpointing."""

    batch_size: PositiveInt = 8
    accumulate: NonNegativeInt = 0
    """The number of microbatches for gradient accumulation. 0 chooses it automatically."""
    epochs: PositiveInt = 50
    patience: NonNegativeInt = 8
    """Early stopping of stage one, in validations. 0 disables it."""
    max_steps: NonNegativeInt = 0
    """The maximum number of steps per phase. 0 is unlimited."""
    learning_rate: PositiveFloat = 1e-4
    backbone_rate: PositiveFloat = 1.0
    """The backbone's learning rate multiplier."""
    schedule: Literal["constant", "cosine"] = "constant"
    warmup_steps: NonNegativeInt = 300
    weight_decay: NonNegativeFloat = 0.0
    clip_norm: PositiveFloat = 5.0
    average_decay: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The decay of the weights' exponential moving average (EMA). 0 disables the EMA."""
    average_span: Annotated[float, Field(gt=0, le=1)] = 0.1
    """EMA warm-up: the maximum mean age of the averaged weights, as a fraction of the steps so far."""
    keep: Literal["best", "last"] = "best"
    init_from: str = ""
    full_rate_objects: NonNegativeInt = 1000
    """Fine-tuning on fewer objects than this reduces the learning rate proportionally."""
    interpolation: Annotated[tuple[Fraction, ...], BeforeValidator(_wrap_number), Field(min_length=1)] = (0.0, 0.5, 1.0)
    """The candidates for the result of fine-tuning: 0 is the starting model, 1 the tuned weights, 0.5 their mean."""
    fine_tuning_rule: Literal[1, 2] = 2
    """2: the result is selected among `interpolation`, and the input size defaults to the starting model's if similar.

    1: the result is the tuned weights, and the input size defaults to that of the scans.
    """
    teacher: str = ""
    precision: Precision = "auto"
    stored_kernels: StoredType = "float32"
    """The dtype of the weights in the model file."""
    validate_every: PositiveInt = 1
    """In epochs."""
    checkpoint_minutes: NonNegativeFloat = 5.0
    profile_steps: NonNegativeInt = 0

    @model_validator(mode="after")
    def _check_microbatch_size(self) -> Self:
        if self.accumulate and self.batch_size % self.accumulate:
            raise ValueError(
                f"batch_size must be a multiple of accumulate, got batch_size={self.batch_size} and "
                f"accumulate={self.accumulate}"
            )
        return self

    @property
    def compares_with_start(self) -> bool:
        """Whether the run fine-tunes, and selects its result by a comparison with the starting model."""
        return bool(self.init_from) and self.fine_tuning_rule > 1

    def scale_learning_rate(self, object_count: int) -> Self:
        """Returns settings with the learning rate reduced for fine-tuning on `object_count` annotated objects.

        On a small dataset, the full learning rate causes catastrophic forgetting.
        """
        if not self.init_from or object_count >= self.full_rate_objects:
            return self
        scaled_rate = max(_MIN_FINE_TUNING_LEARNING_RATE, self.learning_rate * object_count / self.full_rate_objects)
        return self.model_copy(update={"learning_rate": min(self.learning_rate, scaled_rate)})


class HemSettings(Schema):
    """The `hem` group: hard example mining."""

    mode: Literal["add", "exchange", "control", "off"] = "off"
    ranking: AnyRanking = LossRanking()
    ratio: Fraction = 0.1
    """The fraction of the train split that is selected as hard."""
    sample: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The fraction of the train split that is ranked."""
    loops: PositiveInt = 20
    """Epochs per round."""
    rounds: PositiveInt = 3
    patience: PositiveInt = 1
    regions: Fraction = 0.0
    """The fraction of an epoch's crops that are taken at false alarms and missed objects."""
    start_rule: Literal[1, 2] = 2
    """2: mining starts from the checkpoint that stage one selected, and the final model is from a mining round.

    1: mining starts from the last weights of stage one, and the final model may be from stage one.
    """

    @model_validator(mode="after")
    def _check_ratio(self) -> Self:
        if self.mode == "exchange" and self.ratio > 0.5:
            raise ValueError(
                f"mode=exchange requires ratio <= 0.5, so that no scan is both hard and easy, got ratio={self.ratio}"
            )
        if self.sample < min(1, 2 * self.ratio):
            raise ValueError(
                "sample must be at least twice the ratio, or most ranked scans would be selected as hard, "
                f"got sample={self.sample} and ratio={self.ratio}"
            )
        return self


class EvalSettings(Schema):
    """The `eval` group: the evaluation at the end of a run."""

    splits: tuple[Literal["train", "val", "test"], ...] = ("val", "test")
    max_pfa: Fraction = 0.02


class Settings(Schema):
    """A validated, immutable config."""

    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    data: DataSettings = DataSettings()
    augment: AugmentSettings = AugmentSettings()
    model: ModelSettings
    train: TrainSettings = TrainSettings()
    hem: HemSettings = HemSettings()
    eval: EvalSettings = EvalSettings()

    @model_validator(mode="after")
    def _check_hard_regions(self) -> Self:
        if self.hem.regions and not self.augment.crop_size:
            raise ValueError(f"hem.regions={self.hem.regions} requires training on crops: set augment.crop_size")
        if self.augment.crop_size and self.hem.regions + self.augment.object_share > 1:
            raise ValueError(
                "hem.regions and augment.object_share are fractions of one epoch and must sum to at most 1, "
                f"got {self.hem.regions} + {self.augment.object_share}"
            )
        return self

    def with_overrides(self, **groups: Mapping[str, Any]) -> Self:
        """Returns a validated copy with the given fields replaced, as in `with_overrides(hem={"ratio": 0.2})`."""
        fields = self.model_dump()
        for group, overrides in groups.items():
            fields[group] = {**fields[group], **overrides}
        return self.model_validate(fields)


def write_settings(path: Path, settings: Settings) -> None:
    """Writes a run's `config.json`."""
    write_json(path, {"format_version": RUN_FORMAT_VERSION, **settings.model_dump(mode="json")})


def read_settings(path: Path) -> Settings:
    """Reads a run's `config.json` of any format version."""
    try:
        return Settings.model_validate(upgrade_config(parse_json(path.read_bytes())))
    except ValidationError as error:
        raise InputError(f"{path} is invalid:{format_validation_error(error)}") from None
    except (ValueError, TypeError, KeyError):
        raise InputError(f"{path} is corrupt, or is not a run's config.json") from None
