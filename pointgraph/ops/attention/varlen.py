"""Whole clouds on CUDA, through torch's variable-length FlashAttention."""

import torch
from torch.nn.attention.varlen import varlen_attn

from pointgraph.ops.attention.padded import MAX_BATCH_ROWS
from pointgraph.ops.attention.request import Request, Result
from pointgraph.patterns.groups import Groups
from pointgraph.runtime.modes import Modes, is_exporting, is_transformed


def has_flash_attention(device: torch.device) -> bool:
    """Whether FlashAttention is built, enabled and runs on `device`."""
    cuda = torch.backends.cuda
    if device.type != "cuda" or not (cuda.is_flash_attention_available() and cuda.flash_sdp_enabled()):
        return False
    return torch.cuda.get_device_capability(device) >= (8, 0)


def _refusal(request: Request) -> str | None:
    """Why this back end cannot serve `request`, if it cannot."""
    groups, size = request.pattern, request.query.shape[2]
    if not isinstance(groups, Groups):
        return "it takes whole clouds and windows"
    if groups.mask is not None or request.dropout_p or request.need_weights or request.on_weights is not None:
        return "it takes no dense mask or dropout, and gives no weights"
    if groups.is_dense:
        return "dense input has no padding to save"
    if request.query.dtype not in (torch.float16, torch.bfloat16) or request.key_bias is not None:
        return "it takes float16 or bfloat16, and no key padding"
    if size % 8 or size > 192 or request.value.shape[2] != size or request.scale <= 0:
        return "it takes a positive scale and heads of one size, a multiple of 8 up to 192"
    if is_exporting() or is_transformed() or not has_flash_attention(request.query.device):
        return "it needs FlashAttention"
    if (
        groups.queries.longest_if_filled is None
        or groups.keys.longest_if_filled is None
        or groups.keys.count > MAX_BATCH_ROWS
    ):
        return f"it takes at most {MAX_BATCH_ROWS} clouds, sorted and none of them empty"
    return None


def run(request: Request, modes: Modes) -> Result | str:
    return _refusal(request) or _attend(request)


@torch.compiler.disable
def _attend(request: Request) -> Result:
    groups = request.pattern
    assert isinstance(groups, Groups)
    query_ptr = groups.queries.layout.ptr.int()
    key_ptr = query_ptr if groups.keys is groups.queries else groups.keys.layout.ptr.int()
    query, key, value = [tensor.contiguous() for tensor in request[:3]]
    out = varlen_attn(
        query, key, value, query_ptr, key_ptr, groups.queries.longest, groups.keys.longest, scale=request.scale
    )
    assert isinstance(out, torch.Tensor)
    return Result(out)
