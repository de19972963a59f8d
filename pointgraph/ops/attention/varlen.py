"""Whole clouds and windows on CUDA, through torch's variable-length FlashAttention."""

import torch
from torch.nn.attention.varlen import varlen_attn

from pointgraph.modes import is_exporting, is_transformed
from pointgraph.ops.attention.padded import MAX_BATCH_ROWS
from pointgraph.ops.attention.request import Request, Result
from pointgraph.patterns.groups import Groups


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
    if groups.keys.count > MAX_BATCH_ROWS or not groups.buckets.all_filled:
        return f"it takes at most {MAX_BATCH_ROWS} groups, none of them empty"
    return None


def run(request: Request) -> Result | str:
    return _refusal(request) or _attend(request)


@torch.compiler.disable
def _attend(request: Request) -> Result:
    groups = request.pattern
    assert isinstance(groups, Groups)
    queries, keys = groups.queries.layout, groups.keys.layout
    query, key, value = queries.sort(request.query), keys.sort(request.key), keys.sort(request.value)
    out = varlen_attn(
        query.contiguous(), key.contiguous(), value.contiguous(), queries.ptr.int(), keys.ptr.int(),
        *groups.buckets.longest, scale=request.scale,
    )  # fmt: skip
    assert isinstance(out, torch.Tensor)
    return Result(out if queries.order is None else torch.empty_like(out).index_copy(0, queries.order, out))
