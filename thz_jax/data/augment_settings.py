"""The `augment` section of a config: data augmentation during training."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from thz_jax.data.settings import Size
from thz_jax.data.transforms.background_mix import Blend, Graft
from thz_jax.data.transforms.geometric import Warp
from thz_jax.data.transforms.interface import AnyTransform, Transform
from thz_jax.data.transforms.photometric import FaultyLines, Shade, Sharpen, Tones
from thz_jax.structures.schema import Fraction, Schema


class AugmentSettings(Schema):
    """The augmentations and their strengths. The value 0 disables an augmentation.

    Attributes:
      flip: the probability of a horizontal flip.
      vertical_flip: the probability of a vertical flip.
      scale: the maximum absolute log of the isotropic scale factor.
      aspect: the maximum absolute log of an additional scale factor for each axis.
      rotate_deg: the maximum absolute rotation.
      gamma: the maximum absolute log of the gamma exponent.
      gain: the maximum absolute log of the brightness factor.
      shade: the maximum absolute log of a smooth, spatially varying brightness factor.
      sharpen: the maximum weight of an unsharp mask, which blurs when its sampled weight is negative.
      blend: the probability of mixup with a scan without objects.
      graft: the probability of replacing the background around the objects by that of such a scan.
      faulty_lines: the probability of a simulated line artifact.
      mosaic: the probability of a four-image mosaic.
      crop_size: (height, width) of the training crops, or () to train on full scans.
      object_share: the fraction of crops that are centred near an object.
      balance: the strength of class-balanced oversampling of those crops, from 0 (none) to 1 (uniform).
      transforms: custom transforms, applied after the built-in ones.
    """

    flip: Fraction = 0.5
    vertical_flip: Fraction = 0.0
    scale: Fraction = 0.0
    aspect: Fraction = 0.0
    rotate_deg: Annotated[float, Field(ge=0, le=45)] = 0.0
    gamma: Fraction = 0.0
    gain: Fraction = 0.0
    shade: Fraction = 0.0
    sharpen: Fraction = 0.0
    blend: Fraction = 0.0
    graft: Fraction = 0.0
    faulty_lines: Fraction = 0.0
    mosaic: Fraction = 0.0
    crop_size: Size = ()
    object_share: Fraction = 0.6
    balance: Fraction = 0.0
    transforms: tuple[AnyTransform, ...] = ()

    @model_validator(mode="after")
    def _check_mosaic_without_crops(self) -> Self:
        if self.mosaic and self.crop_size:
            raise ValueError(
                f"mosaic={self.mosaic} requires full scans, got crop_size={self.crop_size}: "
                "set mosaic=0 or crop_size=()"
            )
        return self

    def build_warp(self) -> Warp:
        """Returns the affine transform that implements the flips, scaling, rotation and crop."""
        return Warp(**self.model_dump(include=set(Warp.model_fields)))

    def build_transforms(self) -> list[Transform]:
        """Returns the enabled transforms in the order of application. The mosaic is applied after all of them."""
        transforms: list[Transform] = []
        if self.graft:
            transforms.append(Graft(chance=self.graft))
        if self.blend:
            transforms.append(Blend(chance=self.blend))
        transforms.append(self.build_warp())
        if self.sharpen:
            transforms.append(Sharpen(strength=self.sharpen))
        if self.gamma or self.gain:
            transforms.append(Tones(gamma=self.gamma, gain=self.gain))
        if self.shade:
            transforms.append(Shade(strength=self.shade))
        if self.faulty_lines:
            transforms.append(FaultyLines(chance=self.faulty_lines))
        return [*transforms, *self.transforms]
