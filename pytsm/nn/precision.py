"""Lower precision for training, where the hardware makes it faster."""

import torch


def fast_products(device: torch.device) -> torch.autocast:
    """Multiplies in bfloat16 on CPUs that have instructions for it."""
    has = torch.cpu.get_capabilities()
    allowed = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"
    fast = allowed and bool(has.get("avx512_bf16") or has.get("amx_bf16"))
    return torch.autocast("cpu", torch.bfloat16, enabled=fast)
