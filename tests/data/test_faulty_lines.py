import jax
import numpy as np

from thz_jax.data.augment_settings import AugmentSettings
from thz_jax.data.transforms import Example


def classify_artifact(augmented, original, row_indices):
    band = augmented[row_indices]
    conditions = {
        "dead": not band.any(),
        "stuck": np.ptp(band) == 0,
        "repeated": (band == original[row_indices[0] - 1]).all(),
        "gain": np.ptp(band / original[row_indices]) < 1e-5,
        "noise": band.max() <= 16,
    }
    return next(artifact_type for artifact_type, is_met in conditions.items() if is_met)


def test_faulty_lines_adds_one_thin_band_with_the_configured_probability():
    assert len(AugmentSettings().build_transforms()) == 1, "only the warp is enabled by default"
    transform = AugmentSettings(faulty_lines=0.75).build_transforms()[-1]
    pixels = np.random.default_rng(0).uniform(50, 100, (40, 30)).astype(np.float32)
    apply_transform = jax.jit(jax.vmap(lambda key: transform(Example(pixels, None, None), key).pixels))
    artifacts = []
    band_widths = set()
    for image in np.asarray(apply_transform(jax.random.split(jax.random.key(0), 400))):
        for axis, (augmented, original) in enumerate([(image, pixels), (image.T, pixels.T)]):
            changed_rows = np.flatnonzero((augmented != original).all(axis=1))
            if len(changed_rows):
                assert np.array_equal(np.delete(augmented, changed_rows, 0), np.delete(original, changed_rows, 0))
                artifacts.append((axis, classify_artifact(augmented, original, changed_rows)))
                band_widths.add(changed_rows[-1] + 1 - changed_rows[0])
    assert band_widths == {1, 2, 3, 4, 5, 6}
    assert len(set(artifacts)) == 10, "five types on each axis"
    assert 250 < len(artifacts) < 310, "75% of 400, less the repeated bands of width 1, which change nothing"
