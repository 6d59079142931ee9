"""A trainer with a fake train step and a fake eval loop, for fast tests of the training loop's control flow."""

import jax
import numpy as np

from tests.support import make_tiny_settings
from thz_jax.data.dataset import open_dataset
from thz_jax.metrics.detections import Detections
from thz_jax.training.eval_loop import EvalOutput
from thz_jax.training.run_directory import RunDirectory
from thz_jax.training.trainer import Trainer


def get_update_count(variables):
    """Returns the number of fake train steps that produced `variables`."""
    return int(variables["params"]["class_head"]["out"]["bias"][0])


def _fill_weights(state, value):
    variables = jax.tree.map(lambda array: np.full(array.shape, value, array.dtype), state.variables)
    return state._replace(variables=variables, average={name: variables[name] for name in state.average})


def make_fake_trainer(voc, workdir, get_loss=lambda step: 1.0, is_accurate=lambda step: False, **overrides):
    """Returns a trainer whose weights start at 0 and increase by 1 in each step.

    In the eval loop, scan i has the loss i + step. `trainer.ranking_update_counts` collects the update count of the
    weights in each ranking pass.

    Args:
      voc: the dataset's directory.
      workdir: the run directory.
      get_loss: returns the training loss at a step.
      is_accurate: returns True if the model detects all objects at a step. Otherwise it detects none.
      **overrides: passed to `make_tiny_settings`.
    """
    settings = make_tiny_settings(voc, **overrides)
    trainer = Trainer(settings, open_dataset(settings.data), RunDirectory(workdir))

    def fake_train_step(state, microbatches):
        new_state = _fill_weights(state, get_update_count(state.variables) + 1)
        return new_state, {"all": get_loss(trainer.loop_state.step)}

    def fake_eval_loop(variables, scans, description, indices=()):
        if description == "ranking":
            trainer.ranking_update_counts.append(get_update_count(variables))
        step = trainer.loop_state.step
        outputs = []
        for index, record in enumerate(scans.records):
            detections = Detections.from_unsorted(record.boxes_xyxy, np.ones(len(record.labels)), record.labels)
            if not is_accurate(step):
                detections = detections.take(slice(0))
            outputs.append(EvalOutput({"all": index + step}, detections))
        return outputs

    trainer.state = _fill_weights(trainer.state, 0)
    trainer.train_step = fake_train_step
    trainer.eval_loop = fake_eval_loop
    trainer.ranking_update_counts = []
    return trainer
