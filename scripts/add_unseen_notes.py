"""Stores in the shipped models what is known of their error rates on unseen people. Run it after replacing them.

The figures are those of docs/results.md, "Unseen subjects". They become part of `Model.alarm_rule`, model.json and
exports. Recalibration discards them, because they apply to a threshold that was chosen on val.
"""

import argparse

from thz_jax.inference.model_file import SHIPPED_MODELS, read_model, save_model

NOTES = {
    "shipped": (
        "On two unseen people, a shortened training run of this ensemble, at its own threshold from val, stopped 18 of "
        "158 empty screenings (11.4%, 95% CI 6.9% to 17.4%) and missed 29 of 158 carriers (18.4%, 95% CI 12.7% to "
        "25.3%). Run thz calibrate on your own people."
    ),
    "shipped_fast": (
        "Its rates on unseen people are not measured; larger models stopped 11% and 17% of their empty screenings. "
        "Run thz calibrate on your own people."
    ),
}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for name, path in SHIPPED_MODELS.items():
        card, variables = read_model(path)
        calibrations = {
            mode: calibration.model_copy(update={"note": NOTES[name]}) for mode, calibration in card.calibration.items()
        }
        save_model(path, card.model_copy(update={"calibration": calibrations}), variables)
        print(f"Updated {path}")


if __name__ == "__main__":
    main()
