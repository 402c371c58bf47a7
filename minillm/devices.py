"""What differs from one kind of device to another."""

import torch
from torch import nn


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def seed_device(device: torch.device, seed: int) -> None:
    """Seeds the CPU and this kind of device. `torch.manual_seed` visits every kind, which takes as long as a step."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        module = torch.get_device_module(device)
        (getattr(module, "manual_seed_all", None) or module.manual_seed)(seed)


def has_bfloat16(device: torch.device) -> bool:
    """Whether this is a CPU that multiplies in bfloat16. Where that is emulated, it is slower than float32."""
    return (
        device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
