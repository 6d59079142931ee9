"""The base class of augmentations, and their input and output type."""

from typing import Annotated, NamedTuple

from pydantic import BeforeValidator, SerializeAsAny

from thz_jax.structures.batch import Array, Targets
from thz_jax.structures.plugins import Plugin


class Example(NamedTuple):
    """One training image with its targets, without a batch axis."""

    pixels: Array
    """[H, W] float32, from 0 to 255."""
    to_scan: Array
    """[2, 3]: the affine matrix from (x, y, 1) in `pixels` to normalized (0 to 1) coordinates of the scan."""
    targets: Targets
    """Boxes [M, 4] in the coordinates of `pixels`, and labels [M]."""
    background: Array = None
    """[H, W]: the same window of a scan without objects. It is None after `Warp`, and so in custom transforms."""


class Transform(Plugin):
    """An augmentation. A subclass sets a unique `kind`, declares its parameters as fields, and defines `__call__`."""

    family = "transform"

    def __call__(self, example: Example, key: Array) -> Example:
        """Returns the augmented example. It is traced under `jax.jit` and `jax.vmap`, so shapes must be static.

        A transform that moves pixels must also update `example.targets.boxes_xyxy` and `example.to_scan`.

        Args:
          example: one image, with float32 pixels [H, W].
          key: a PRNG key. It must be the only source of randomness, so that a resumed run is reproducible.
        """
        raise NotImplementedError


AnyTransform = Annotated[SerializeAsAny[Transform], BeforeValidator(Transform.resolve_kind)]
"""The type of a config field that accepts any registered transform."""
