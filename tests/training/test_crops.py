"""End-to-end test of the compact config: windows on the host, crops on the device, and inference on full scans."""

from tests.support import make_tiny_settings
from thz_jax.config import load_config, resolve_settings
from thz_jax.data.dataset import open_dataset
from thz_jax.metrics.voc import compute_mean_ap
from thz_jax.training.run_directory import RunDirectory
from thz_jax.training.trainer import Trainer


def test_model_trained_on_crops_generalizes_to_full_val_scans(voc, tmp_path):
    settings = resolve_settings(load_config("compact_short")).with_overrides(
        data=make_tiny_settings(voc).data.model_dump(),
        model={"pretrained": "", "blocks": (1, 1, 1), "width": 8, "head_width": 16, "head_depth": 1, "zoom": 1.0},
        augment={"crop_size": (64, 48), "rotate_deg": 5.0, "vertical_flip": 0.0},
        train={"batch_size": 8, "epochs": 40, "validate_every": 40, "learning_rate": 0.01, "backbone_rate": 1.0},
        hem={"mode": "off"},
    )
    dataset = open_dataset(settings.data)
    trainer = Trainer(settings, dataset, RunDirectory(tmp_path))
    trainer.run_until("validate")
    outputs = trainer.eval_loop(trainer.state.inference_variables, trainer.val_scans, "evaluating")
    detections = [output.detections for output in outputs]
    assert compute_mean_ap(dataset.get_split("val"), detections, len(dataset.classes)) > 0.8
