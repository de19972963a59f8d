"""From a checkpoint of Volt's authors to the constructor's arguments, and from its weights to ours."""

import re
from collections.abc import Mapping, Sequence

from torch import Tensor

from pointgraph.models.files import Source, read_source, spellings, without
from pointgraph.models.weights import Arguments, Model, build_with_weights

# The authors' names, and ours.
_NAMES = (
    ("tokenizer.proj.", "stem."),
    ("blocks.", "encoder.blocks."),
    (".mlp.fc1.", ".mlp.lins.0."),
    (".mlp.fc2.", ".mlp.lins.1."),
    ("decoder.pre.0.", "decoder.norm1."),
    ("decoder.pre.2.", "decoder.linear."),
    ("decoder.pre.3.", "decoder.norm2."),
    ("decoder.unembed.proj.weight", "decoder.conv.weight"),
    ("decoder.unembed.bias", "decoder.conv.bias"),
    ("decoder.post.0.", "decoder.norm3."),
)
_INDOOR_VOXEL_SIZE, _HEAD_SIZE = 0.02, 64


def load(
    kind: type[Model], source: Source, condition: str | None, ignore: str | Sequence[str], changes: Arguments
) -> Model:
    """See `Volt.from_checkpoint`."""
    tensors = without(read_source(source, prefers_ema=True)[0], ignore)
    weights = {spellings(key)[-1]: tensor for key, tensor in tensors.items()}
    if len(weights) < len(tensors):
        raise ValueError("the checkpoint holds several models; `ignore` the prefixes of all but one")
    weights = _with_one_head(weights, condition)
    if "stem.weight" in weights:  # Our own state dict.
        return build_with_weights(kind, _arguments(weights, weights["stem.weight"].shape[1]), changes, weights)
    weights = {_our_name(key): tensor for key, tensor in weights.items()}
    stride = _fold_kernels(weights)
    return build_with_weights(kind, _arguments(weights, stride), changes, weights, _their_name)


def _our_name(key: str) -> str:
    for theirs, ours in _NAMES:
        key = key.replace(theirs, ours)
    return key


def _their_name(key: str) -> str:
    for theirs, ours in _NAMES:
        key = key.replace(ours, theirs)
    return key


def _with_one_head(tensors: dict[str, Tensor], condition: str | None) -> dict[str, Tensor]:
    """Leave out the other data sets' heads, and those that only learn from a teacher."""
    conditions = list(dict.fromkeys(key.split(".")[1] for key in tensors if key.startswith("seg_heads.")))
    if condition is None and len(conditions) == 1:
        condition = conditions[0]
    if (conditions or condition is not None) and condition not in conditions:
        raise ValueError(f"`condition` must name one of the checkpoint's heads, {conditions}, got {condition!r}")
    renamed = {key.replace(f"seg_heads.{condition}.", "head."): tensor for key, tensor in tensors.items()}
    return {key: tensor for key, tensor in renamed.items() if not key.startswith(("seg_heads.", "distill_heads."))}


def _matrix(weights: Mapping[str, Tensor], key: str) -> Tensor:
    if key not in weights:
        raise ValueError(f"the checkpoint lacks {_their_name(key)!r}; is it Volt's?")
    if (weight := weights[key]).dim() != 2 or not weight.numel():
        raise ValueError(f"the checkpoint's {_their_name(key)!r} must be a matrix, got shape {tuple(weight.shape)}")
    return weight


def _fold_kernels(weights: dict[str, Tensor]) -> int:
    """Turn the authors' two linears over whole patches into convolutions' weights, and return their stride."""
    stem, spread = _matrix(weights, "stem.weight"), _matrix(weights, "decoder.conv.weight")
    width = spread.shape[1]
    stride = round((len(spread) / width) ** (1 / 3))
    if len(spread) != stride**3 * width or stem.shape[1] % stride**3:
        raise ValueError(
            "the checkpoint's 'tokenizer.proj.weight' and 'decoder.unembed.proj.weight' must be for patches of one "
            f"size, got shapes {tuple(stem.shape)} and {tuple(spread.shape)}"
        )
    weights["stem.weight"] = stem.unflatten(1, (stride, stride, stride, -1))
    weights["decoder.conv.weight"] = spread.unflatten(0, (stride, stride, stride, width)).movedim(3, 0)
    return stride


def _arguments(weights: Mapping[str, Tensor], stride: int) -> dict[str, object]:
    block = "encoder.blocks.0"
    hidden, channels = _matrix(weights, f"{block}.mlp.lins.0.weight").shape
    head_norm, ratio = weights.get(f"{block}.attn.q_norm.weight"), hidden / channels
    return {
        "in_channels": weights["stem.weight"].shape[-1],
        "out_channels": len(_matrix(weights, "head.weight")) if "head.weight" in weights else None,
        "voxel_size": _INDOOR_VOXEL_SIZE,
        "channels": channels,
        "depth": len({found[1] for key in weights if (found := re.match(r"encoder\.blocks\.(\d+)\.", key))}),
        "decoder_channels": len(weights["decoder.conv.weight"]),
        "head_size": _HEAD_SIZE if head_norm is None else head_norm.numel(),
        "stride": stride,
        "mlp_ratio": ratio if int(channels * ratio) == hidden else (hidden + 0.5) / channels,
        "qk_norm": head_norm is not None,
        "layer_scale": 1.0 if f"{block}.ls1.gamma" in weights else None,
    }
