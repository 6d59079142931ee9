"""Measures the throughput of the training input pipeline on the host, in images per CPU second."""

import argparse
import time

from thz_jax.cli.runtime import set_up_output
from thz_jax.config import load_config, resolve_settings
from thz_jax.data.dataset import Dataset, compute_native_size, open_dataset
from thz_jax.data.pipeline import PhaseBatches
from thz_jax.data.sampling import TrainingSet
from thz_jax.data.scans import ScanSet
from thz_jax.data.settings import DataSettings
from thz_jax.report.page import Table

_SCAN_COUNT = 256
_BATCH_SIZE = 16
_STEP_COUNT = 32


def measure_throughput(dataset: Dataset, config_name: str, cache_mb: int) -> int:
    """Returns the images per CPU second. A nonzero `cache_mb` fills the cache before the measurement."""
    records = dataset.get_split("train")[:_SCAN_COUNT]
    scans = ScanSet(records, dataset.reader.read_pixels, compute_native_size(records), cache_mb)
    if cache_mb:
        for index in range(len(scans)):
            scans.load_scan(index)
    batches = PhaseBatches(
        scans=scans,
        training_set=TrainingSet(range(len(scans))),
        augment=resolve_settings(load_config(config_name)).augment,
        seed=(0,),
        batch_size=_BATCH_SIZE,
        steps_per_epoch=_SCAN_COUNT // _BATCH_SIZE,
        rows=range(_BATCH_SIZE),
    )
    start_cpu_s = time.process_time()
    image_count = sum(len(batches[step].seeds) for step in range(_STEP_COUNT))
    return round(image_count / (time.process_time() - start_cpu_s))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", metavar="VOC_DIR")
    args = parser.parse_args()
    set_up_output()
    dataset = open_dataset(DataSettings(source=args.source))
    rows = [
        [name, measure_throughput(dataset, name, cache_mb=0), measure_throughput(dataset, name, cache_mb=2048)]
        for name in ("hem_crops", "compact")
    ]
    print(Table("input_pipeline", ["config", "uncached", "cached"], rows).to_text())


if __name__ == "__main__":
    main()
