"""A trained detector whose classes are mapped to other names. Its weights, boxes and top scores are unchanged."""

from typing import Literal, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from pydantic import model_validator

from tfds_thz.errors import InputError
from thz_jax.detectors.interface import Detector, DetectorSettings, Losses, ModelSettings, Variables
from thz_jax.structures.batch import Images, ScoredBoxes, Targets
from thz_jax.structures.schema import Fraction

_SOURCE_KEY = "source"
"""Flax's name for `Relabelled.source`, and so its key in stored weights."""


class RelabelledSettings(DetectorSettings):
    """Config of a detector with renamed classes. Fine-tuning creates it if it keeps the starting model.

    Attributes:
      source: The settings of the wrapped detector.
      source_classes: The class names of the wrapped detector.
      class_map: [source classes, classes]. A candidate of source class j becomes a candidate of each class k, with its
        score multiplied by `class_map[j][k]`. The maximum of each row is 1, so every box keeps its top score.
    """

    kind: Literal["relabelled"] = "relabelled"
    source: ModelSettings
    source_classes: tuple[str, ...]
    class_map: tuple[tuple[Fraction, ...], ...]

    @model_validator(mode="after")
    def _check_class_map(self) -> Self:
        is_matrix = len(self.class_map) == len(self.source_classes) and len(set(map(len, self.class_map))) == 1
        if not is_matrix or any(max(row, default=0) != 1 for row in self.class_map):
            raise ValueError("class_map must be a matrix with one row per source class, and a maximum of 1 in each row")
        return self

    @property
    def has_fast_mode(self) -> bool:
        return self.source.has_fast_mode

    def build(self, num_classes: int, dtype: DTypeLike = jnp.float32) -> Detector:
        return Relabelled(self, num_classes, dtype)


class Relabelled(Detector):
    """Runs the source detector and maps the labels of its candidates. It cannot be trained."""

    settings: RelabelledSettings

    def setup(self) -> None:
        source = self.settings.source.build(len(self.settings.source_classes), self.dtype)
        self.source = source.clone(fast_paths=self.fast_paths)

    def loss(self, images: Images, targets: Targets, train: bool) -> Losses:
        raise InputError("a model of kind relabelled cannot be trained. Pass it as train.init_from to fine-tune it.")

    def candidates(self, images: Images, fast: bool) -> ScoredBoxes:
        candidates = self.source.candidates(images, fast)
        batch_size, candidate_count = candidates.scores.shape
        source_labels = jax.nn.one_hot(candidates.labels, len(self.settings.source_classes))
        # Not a matmul, which an accelerator would compute at a reduced precision.
        score_factors = (source_labels[..., None] * jnp.array(self.settings.class_map)).sum(axis=-2)
        return ScoredBoxes(
            boxes_xyxy=candidates.boxes_xyxy.repeat(self.num_classes, axis=1),
            scores=(candidates.scores[..., None] * score_factors).reshape(batch_size, -1),
            labels=jnp.tile(jnp.arange(self.num_classes), (batch_size, candidate_count)),
        )

    def extract_features(self, images: Images) -> dict[int, Array]:
        return self.source.extract_features(images)

    def compute_heatmap(self, images: Images) -> Array:
        return self.source.compute_heatmap(images)


def wrap_source_variables(source_variables: Variables) -> Variables:
    """Returns the variables of a `Relabelled`, given those of its source."""
    return {collection: {_SOURCE_KEY: tree} for collection, tree in source_variables.items()}


def get_source_variables(variables: Variables) -> Variables:
    """Inverts `wrap_source_variables`."""
    return {collection: trees[_SOURCE_KEY] for collection, trees in variables.items()}
