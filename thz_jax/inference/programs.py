"""The device programs of a model: its detector and the damage network, on batches of preprocessed scans."""

from functools import cache, partial
from typing import NamedTuple

import jax
import jax.export

from thz_jax.detectors.interface import Detector, Variables, detect_objects
from thz_jax.devices.batched_inference import BatchedPmap
from thz_jax.inference.preprocessing import DeviceInput
from thz_jax.quality.damage_limit import DamagePeak
from thz_jax.quality.damage_network import load_damage_network
from thz_jax.structures.batch import ScoredBoxes


class DeviceOutput(NamedTuple):
    """The outputs of a program.

    Attributes:
      detections: the boxes after NMS.
      candidates: the boxes before NMS, if requested.
      damage_peak: None if the model runs without the damage network.
    """

    detections: ScoredBoxes
    candidates: ScoredBoxes | None
    damage_peak: DamagePeak | None


for _output_type in (DeviceOutput, ScoredBoxes, DamagePeak):  # for the trace cache
    jax.export.register_namedtuple_serialization(_output_type, serialized_name=f"thz_jax.{_output_type.__name__}")


def run_networks(
    detector: Detector,
    fast: bool,
    has_damage_network: bool,
    variables: Variables,
    inputs: DeviceInput,
    with_candidates: bool = False,
) -> DeviceOutput:
    """Runs the detector, and the damage network if `has_damage_network`, on a batch."""
    detections, candidates = detect_objects(detector, variables, inputs.images, fast)
    damage_peak = None
    if has_damage_network:
        optimized = "convolutions" in detector.fast_paths
        damage_peak = load_damage_network().find_peaks(inputs.images.pixels, inputs.region_xyxy, optimized)
    return DeviceOutput(detections, candidates if with_candidates else None, damage_peak)


def build_programs(
    detector: Detector, fast: bool, has_damage_network: bool, canvas_hw: tuple[int, int]
) -> tuple[BatchedPmap, BatchedPmap]:
    """Returns a program of `run_networks` with candidates, and one without them.

    `jax.pmap` never releases a function, so the programs take the weights as an argument and do not close over them.
    """
    function = partial(run_networks, detector, fast, has_damage_network)
    return BatchedPmap(partial(function, with_candidates=True), canvas_hw), BatchedPmap(function, canvas_hw)


get_shared_programs = cache(build_programs)
"""Models that differ only in weights or thresholds compile once. Not for plug-ins, which may change between loads."""
