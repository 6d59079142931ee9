"""The torchvision backend: its RetinaNet with the backbone, levels, anchors and input size of the config `hem`."""

import torch
from torchvision.models.detection import RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from speed import BOXES_XYXY, NUM_CLASSES, SCAN_HW, BenchmarkCase, DeviceInfo, Workload, generate_random_scans

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def _build_model() -> RetinaNet:
    backbone = resnet_fpn_backbone(
        backbone_name="resnet50",
        weights=None,
        trainable_layers=5,
        returned_layers=[1, 2, 3, 4],
        extra_blocks=LastLevelP6P7(2048, 256),
    )
    # Scales the residual branches down. With frozen batch norm and random weights the activations would explode.
    for name, buffer in backbone.named_buffers():
        if name.endswith("bn3.weight"):
            buffer.fill_(0.1)
    anchor_sizes = tuple(tuple(4 * 2 ** (level + octave / 3) for octave in range(3)) for level in range(2, 8))
    model = RetinaNet(
        backbone,
        NUM_CLASSES,
        min_size=min(SCAN_HW),
        max_size=max(SCAN_HW),
        size_divisible=1,
        anchor_generator=AnchorGenerator(anchor_sizes, ((0.5, 1.0, 2.0),) * len(anchor_sizes)),
        detections_per_img=100,
    )
    return model.to(_DEVICE, memory_format=torch.channels_last)


def prepare_workload(case: BenchmarkCase) -> Workload:
    use_mixed_precision = case.mode != "float32"
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = use_mixed_precision
    torch.backends.cuda.matmul.allow_tf32 = use_mixed_precision
    model = _build_model().train(case.task != "inference")
    pixels = torch.tensor(generate_random_scans(case.batch_size))
    if case.mode == "compiled":  # the other parts have data-dependent shapes
        model.backbone.compile()
        model.head.compile()
    target = {"boxes": torch.tensor(BOXES_XYXY).to(_DEVICE), "labels": torch.arange(len(BOXES_XYXY)).to(_DEVICE)}
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)

    def run_iteration() -> object:
        images = list((pixels.to(_DEVICE) / 255)[:, None].expand(-1, 3, -1, -1))
        with torch.autocast(_DEVICE, torch.bfloat16, use_mixed_precision), torch.inference_mode(case.task != "train"):
            if case.task == "inference":
                return [{name: value.cpu() for name, value in detections.items()} for detections in model(images)]
            loss_terms = model(images, [target] * len(images))
            loss = torch.stack(list(loss_terms.values())).sum()
        if case.task == "train":
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 5)
            optimizer.step()
        return loss.item()

    return run_iteration


def get_device_info() -> DeviceInfo:
    if _DEVICE == "cpu":
        return DeviceInfo(f"cpu, PyTorch {torch.__version__}", peak_memory_bytes=None)
    return DeviceInfo(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}", torch.cuda.max_memory_allocated())
