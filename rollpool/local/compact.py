"""Faster linear layers for the CPU: weights stored in 16 bits, arithmetic still in float32.

Decoding on a CPU waits for memory, and most checkpoints are 16-bit to begin with. Reading half the
bytes, in a layout made for small batches, about doubles the speed with the same results.
"""

import torch
from torch import nn

# Half of float16's smallest step: all that a bfloat16 weight can lose, and only if it is tiny.
_NEGLIGIBLE = 2.0**-25


class CompactLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self._packed = torch.ops.quantized.linear_prepack_fp16(linear.weight, linear.bias)

    def expand(self) -> nn.Linear:
        """An ordinary layer again, for weights that training has taken beyond 16 bits."""
        weight, bias = torch.ops.quantized.linear_unpack_fp16(self._packed)
        linear = nn.Linear(weight.shape[1], weight.shape[0], bias is not None, device="meta")
        linear.weight = nn.Parameter(weight, requires_grad=False)
        if bias is not None:
            linear.bias = nn.Parameter(bias, requires_grad=False)
        return linear

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs: torch.Tensor = torch.ops.quantized.linear_dynamic_fp16(inputs, self._packed)
        return outputs


@torch.no_grad()
def compact(network: nn.Module) -> None:
    """Replace each linear layer whose weights fit in 16 bits, if this torch has the kernels."""
    if "fbgemm" not in torch.backends.quantized.supported_engines:
        return
    if not hasattr(torch.ops.quantized, "linear_dynamic_fp16"):
        return
    for name, child in network.named_children():
        if type(child) is nn.Linear and _fits(child.weight):
            setattr(network, name, CompactLinear(child))
        else:
            compact(child)


def _fits(weight: torch.Tensor) -> bool:
    return float(weight.half().float().sub_(weight).abs_().max()) <= _NEGLIGIBLE
