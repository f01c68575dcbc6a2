"""Mixed precision on devices that compute in bfloat16 natively."""

from contextlib import AbstractContextManager, nullcontext

import torch


def use_mixed_precision(device: torch.device, *, includes_cpu: bool) -> AbstractContextManager:
    """Return a bfloat16 autocast context, or an empty one where bfloat16 would be emulated."""
    if device.type == "cuda":
        is_enabled = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_enabled = (
            includes_cpu
            and device.type == "cpu"
            and torch.cpu.get_capabilities().get("avx512_bf16")
        )
    return torch.autocast(device.type, torch.bfloat16) if is_enabled else nullcontext()
