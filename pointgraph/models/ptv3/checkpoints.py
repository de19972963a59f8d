"""From a checkpoint to the constructor's arguments, and from its weights to ours."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from pointgraph.layers import Attention
from pointgraph.models.files import Source, read_source, without
from pointgraph.models.ptv3.keys import is_ours, pretrained_backbone, rename, their_name
from pointgraph.models.ptv3.stages import SerializedStage
from pointgraph.models.ptv3.variants import VARIANTS, find_variant
from pointgraph.models.weights import Arguments, Model, build_with_weights, some
from pointgraph.runtime.checks import head_size

_FREQUENCIES = ".attn.rope.inv_freq"
_TELLING_KEYS = {
    r"\.rope\.": ("utonia",),
    r"\.block\d+\.(conv|norm0)\.": ("litept",),
    r"\.cpe[._]": ("ptv3-1.5.1", "ptv3", "sonata", "utonia"),
}
# The authors' constructor arguments: those that are ours by another name, ...
_ARGUMENTS = {
    "order": "orders",
    "stride": "stride",
    "enc_patch_size": "patch_size",
    "qk_scale": "qk_scale",
    "attn_drop": "attn_dropout",
    "proj_drop": "dropout",
    "drop_path": "drop_path",
    "shuffle_orders": "shuffle_orders",
    "mlp_ratio": "mlp_ratio",
}
# ... those that must keep their default, ...
_FIXED = {"pre_norm": True, "enable_rpe": False, "pdnorm_bn": False, "pdnorm_ln": False}
# ... and those that the weights show, that are read below, or that concern only the authors' training and precision.
_OTHERS = re.compile(
    r"(enc|dec)_(depths|channels|num_head|conv|attn|rope_freq)|dec_patch_size|in_channels|qkv_bias|layer_scale|"
    r"rope_base|dec_rope_enable|(enc|cls)_mode|mask_token|type|traceable|freeze_encoder|enable_flash|upcast_\w+|pdnorm_\w+|\w+_coords"
)


@dataclass
class Checkpoint:
    """Weights under our names."""

    variant: str
    weights: dict[str, Tensor]
    keys: dict[str, str]
    """What the checkpoint calls each of them."""
    config: dict[str, object]
    frequencies: dict[str, Tensor]
    """Utonia's rotary rates, which we work out from their base."""

    @property
    def is_ours(self) -> bool:
        """Whether it is our own state dict, whose rotary channels are in our order and which holds no rates."""
        return any(is_ours(key) for key in self.keys.values())

    def arguments(self) -> dict[str, object]:
        """Those of the constructor that the checkpoint decides."""
        stem, head = self._matrix("encoder.0.entry.linear.weight"), self.weights.get("head.weight")
        if (stem.dim() > 2) != VARIANTS[self.variant].has_conv_stem:
            fitting = [name for name, variant in VARIANTS.items() if variant.has_conv_stem == (stem.dim() > 2)]
            key = self.keys["encoder.0.entry.linear.weight"]
            raise ValueError(f"the checkpoint's {key!r} does not fit {self.variant!r}; such a stem is one of {fitting}")
        arguments: dict[str, object] = {
            "variant": self.variant,
            "in_channels": stem.shape[-1],
            "out_channels": None if head is None else len(self._matrix("head.weight")),
            "voxel_size": VARIANTS[self.variant].voxel_size,
            "qkv_bias": any(key.endswith("qkv.bias") for key in self.weights),
            "layer_scale": 1.0 if any(key.endswith(".gamma") for key in self.weights) else None,
        }
        hidden = [self._matrix(key).shape for key in self.weights if key.endswith("mlp.lins.0.weight")]
        if hidden:  # The least ratio that rounds down to every width.
            ratio = max(units / channels for units, channels, *_ in hidden)
            arguments["mlp_ratio"] = ratio if ratio.is_integer() else ratio * (1 + 1e-12)
        stages = self._stages("encoder", "") | self._stages("decoder", "decoder_")
        return arguments | stages | self._rotary_arguments() | self._config_arguments()

    def build(self, kind: type[Model], changes: Arguments) -> Model:
        """A model that holds every one of these weights, but for the parts that `changes` replace."""
        model = build_with_weights(kind, self.arguments(), changes, self.weights, self._stored_name)
        for stage in model.modules():
            if isinstance(stage, SerializedStage) and stage.plan.rope_base is not None and not self.is_ours:
                for block in stage.blocks:
                    _pair_adjacent_channels(cast(Attention, block.attn))
        return model

    def _stored_name(self, key: str) -> str:
        return self.keys.get(key, key) if self.is_ours or key in self.keys else their_name(key)

    def _matrix(self, key: str) -> Tensor:
        if key not in self.weights:
            raise ValueError(f"the checkpoint lacks {self._stored_name(key)!r}")
        if (weight := self.weights[key]).dim() < 2 or not weight.numel():
            raise ValueError(f"the checkpoint's {self.keys[key]!r} must be a matrix, got shape {tuple(weight.shape)}")
        return weight

    def _count(self, prefix: str) -> int:
        """How many numbered modules there are under `prefix`."""
        return len({key.removeprefix(prefix).partition(".")[0] for key in self.weights if key.startswith(prefix)})

    def _stages(self, side: str, prefix: str) -> dict[str, object]:
        channels, depths, kinds = [], [], []
        for stage in range(self._count(f"{side}.")):
            convs, blocks = self._count(f"{side}.{stage}.convs."), self._count(f"{side}.{stage}.blocks.")
            channels.append(len(self._matrix(f"{side}.{stage}.entry.linear.weight")))
            depths.append(max(convs, blocks))
            may_omit = self.variant == "litept"
            kinds.append("both" if not may_omit or (convs and blocks) else "attention" if blocks else "conv")
        if not channels:  # A decoder that the caller adds has the variant's other sizes.
            return {f"{prefix}channels": ()}
        arguments: dict[str, object] = {"channels": channels, "depths": depths, "blocks": kinds}
        for name, found in (f"{side[:3]}_channels", channels), (f"{side[:3]}_depths", depths):
            if self._listed(name) not in ([], found):
                raise ValueError(f"the config's `{name}` is {self.config[name]}, but the weights have {found}")
        sizes = self._head_sizes(side, channels)
        if set(sizes) - {VARIANTS[self.variant].head_size} or self._listed(f"{side[:3]}_num_head"):
            arguments["head_size"] = sizes  # Otherwise the decoder follows a `head_size` that the caller gives.
        return {prefix + name: value for name, value in arguments.items()}

    def _head_sizes(self, side: str, channels: list[int]) -> list[int]:
        """From the config, or else from the number of rotary rates, or else the variant's."""
        if heads := self._listed(f"{side[:3]}_num_head", len(channels)):
            return [head_size("channels", width, count) for width, count in zip(channels, heads, strict=True)]
        rates = [self.frequencies.get(f"{side}.{stage}.blocks.0") for stage in range(len(channels))]
        return [VARIANTS[self.variant].head_size if each is None else 6 * each.numel() for each in rates]

    def _listed(self, name: str, count: int | None = None) -> list[int]:
        """One of the config's lists of a number for each stage."""
        values = self.config.get(name) or []
        if not isinstance(values, Sequence) or (values and count not in (None, len(values))):
            raise ValueError(f"the config's `{name}` must have an entry for each of the weights' stages, got {values}")
        return list(values)

    def _rotary_arguments(self) -> dict[str, object]:
        if self.variant == "litept":
            bases = {*self._listed("enc_rope_freq"), *self._listed("dec_rope_freq")}
            if len(bases) > 1:
                raise ValueError(f"the config's `enc_rope_freq` and `dec_rope_freq` must be one value, got {bases}")
            return {"rope_base": bases.pop()} if bases else {}
        if self.variant != "utonia" or self.is_ours:
            return {}
        if not self.frequencies:
            raise ValueError("the checkpoint lacks 'attn.rope.inv_freq', which 'utonia' has; is it 'sonata'?")
        sides = {block.partition(".")[0] for block in self.frequencies}
        blocks = [key.removesuffix(".attn.qkv.weight") for key in self.weights if key.endswith(".attn.qkv.weight")]
        if missing := [
            block for block in blocks if block.startswith(("encoder", *sides)) and block not in self.frequencies
        ]:
            raise ValueError(f"the checkpoint lacks {their_name(missing[0] + _FREQUENCIES)!r}, as the authors name it")
        longest = max(self.frequencies.values(), key=Tensor.numel).flatten().double()
        base = float(f"{float(longest[1] ** -len(longest)):.5g}") if len(longest) > 1 else 1.0
        for block, rates in self.frequencies.items():
            expected = base ** -(torch.arange(rates.numel(), device=rates.device) / rates.numel())
            if not torch.allclose(rates.flatten().float(), expected.float(), rtol=1e-2):
                key = self.keys[block + _FREQUENCIES]
                raise ValueError(f"the checkpoint's {key!r} must be powers of the base {base}, got {rates.tolist()}")
        return {"rope_base": base, "decoder_rope": self._decoder_rotates("decoder" in sides)}

    def _decoder_rotates(self, has_rates: bool) -> bool:
        """The weights say so if they have decoder blocks. Otherwise the config does, for a decoder that is added."""
        enabled = self.config.get("dec_rope_enable")
        if not any(re.match(r"decoder\.\d+\.blocks\.", key) for key in self.weights):
            return enabled is None or bool(enabled)
        if enabled not in (None, has_rates):
            raise ValueError(f"the config's `dec_rope_enable={enabled!r}` contradicts the decoder's weights")
        return has_rates

    def _config_arguments(self) -> dict[str, object]:
        for name, value in self.config.items():
            is_known = value == _FIXED[name] if name in _FIXED else name in _ARGUMENTS or _OTHERS.fullmatch(name)
            if not is_known:
                raise ValueError(f"the config's `{name}={value!r}` is not supported")
        sizes, decoder_sizes = self._listed("enc_patch_size"), self._listed("dec_patch_size")
        if self._count("decoder.") and sizes and decoder_sizes not in ([], sizes[:-1]):
            raise ValueError(
                f"the config's `dec_patch_size` must equal the encoder's {sizes[:-1]}, got {decoder_sizes}"
            )
        return {ours: self.config[theirs] for theirs, ours in _ARGUMENTS.items() if theirs in self.config}


def read(source: Source, variant: str, head: Source | None, ignore: str | Sequence[str]) -> Checkpoint:
    """See `PointTransformerV3.from_checkpoint`."""
    find_variant(variant)
    tensors, config = read_source(source)
    tensors = without(tensors, ignore)
    tensors = {key: tensors[key] for key in pretrained_backbone(tensors)}
    if head is not None:
        added = read_source(head)[0]
        if repeated := [key for key in added if key in tensors]:
            raise ValueError(f"both the checkpoint and `head` have {some(repeated)}; `ignore` the checkpoint's")
        tensors |= added
    keys = rename(tensors)
    _check_variant(variant, [*tensors])
    weights = {ours: tensors[theirs] for ours, theirs in keys.items()}
    rotary = [key for key in weights if key.endswith(_FREQUENCIES)]
    frequencies = {key.removesuffix(_FREQUENCIES): weights.pop(key) for key in rotary}
    return Checkpoint(variant, weights, keys, config, frequencies)


def _check_variant(variant: str, keys: list[str]) -> None:
    for pattern, owners in _TELLING_KEYS.items():
        if variant not in owners and (found := [key for key in keys if re.search(pattern, key)]):
            raise ValueError(f"the checkpoint's {found[0]!r} belongs to one of {owners}, not to {variant!r}")


@torch.no_grad()
def _pair_adjacent_channels(attn: Attention) -> None:
    """Reorder the channels of queries and keys, which changes no logit, to where `RotaryEncoding` turns them.

    The authors lay a head out as (axis, half of a pair, rate), and we as (rate, axis, half of a pair).
    """
    for tensor in attn.qkv.parameters():
        heads = tensor[: 2 * attn.dim].unflatten(0, (2 * attn.num_heads, 3, 2, -1))
        tensor[: 2 * attn.dim] = heads.movedim(3, 1).flatten(0, 3).clone()
