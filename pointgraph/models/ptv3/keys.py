"""The names that the weights have in other people's checkpoints."""

import re
from collections.abc import Collection, Iterable

from pointgraph.models.files import spellings
from pointgraph.models.weights import some

_OURS = re.compile(r"(en|de)coder\.\d+\.")
_STAGE = r"(?P<side>enc|dec)\.(?P=side)(?P<stage>\d+)\."
_COPIED_STAGE = r"(?:(?P<side>enc|dec)oder\.)?blocks\.(?P<stage>\d+)\."

# Each table gives our name for a module, from the authors' names and from `torch_pointcloud`'s.
_OUTSIDE_STAGES = {
    "encoder.0.entry.linear": ("embedding.stem.conv", "embedding.stem.linear", "encoder.stem.stem", "stem.stem"),
    "encoder.0.entry.norm": ("embedding.stem.norm", "encoder.stem.norm", "stem.norm"),
    "head": ("seg_head", "head"),
}
_IN_STAGE = {
    "entry.linear": ("down.proj", "up.proj.0", "downsample.proj", "upsample.proj"),
    "entry.norm": ("down.norm.0", "up.proj.1", "downsample.norm", "upsample.norm"),
    "skip.linear": ("up.proj_skip.0", "upsample.proj_skip"),
    "skip.norm": ("up.proj_skip.1", "upsample.norm_skip"),
}
_IN_BLOCK = {
    "convs.{}.conv": ("cpe.0", "conv.0", "cpe_conv"),
    "convs.{}.linear": ("cpe.1", "conv.1", "cpe_proj"),
    "convs.{}.norm": ("cpe.2", "conv.2", "cpe_norm"),
    "norms.{}": ("norm0.0",),
    "blocks.{}.norm1": ("norm1.0", "norm1"),
    "blocks.{}.norm2": ("norm2.0", "norm2"),
    "blocks.{}.attn.qkv": ("attn.qkv",),
    "blocks.{}.attn.proj": ("attn.proj",),
    "blocks.{}.attn.rope": ("attn.rope",),
    "blocks.{}.ls1": ("ls1.0",),
    "blocks.{}.ls2": ("ls2.0",),
    "blocks.{}.mlp.lins.0": ("mlp.0.fc1", "mlp.0"),
    "blocks.{}.mlp.lins.1": ("mlp.0.fc2", "mlp.3"),
}
_UNSUPPORTED = {
    r"\.rpe\.": "a learned bias on relative positions (`enable_rpe`), as in the S3DIS checkpoint",
    r"\.(norm|norms|modulation)\.\d+\.(weight|bias)|\.norm\.\d+\.running": "a norm for each data set (PPT)",
}


def rename(keys: Iterable[str]) -> dict[str, str]:
    """The checkpoint's key for each of ours."""
    bare = {key: spellings(key)[-1].replace("_orig_mod.", "") for key in keys}
    # `torch_pointcloud` numbers the decoder's stages in the order in which they run.
    copied_stages = {name.split(".")[2] for name in bare.values() if name.startswith("decoder.blocks.")}
    theirs: dict[str, str] = {}
    unknown = []
    for key, name in bare.items():
        if name == "embedding.mask_token":  # Only pretraining uses it.
            continue
        module, _, tensor = name.rpartition(".")
        if (ours := _our_module(module.removesuffix(".module"), len(copied_stages))) is None:
            unknown.append(key)
        elif theirs.setdefault(ours := f"{ours}.{tensor}", key) != key:
            raise ValueError(f"the checkpoint's {theirs[ours]!r} and {key!r} are the same weight; `ignore` one")
    for pattern, feature in _UNSUPPORTED.items():
        if found := [key for key in unknown if re.search(pattern, key)]:
            raise ValueError(f"the checkpoint's {found[0]!r} is {feature}, which is not supported")
    if unknown:
        raise ValueError(f"the checkpoint has keys that no variant has: {some(unknown)}; `ignore` leaves keys out")
    return theirs


def is_ours(key: str) -> bool:
    """Whether `key` is that of a stage in our own state dict."""
    return _OURS.match(spellings(key)[-1]) is not None


def pretrained_backbone(keys: Collection[str]) -> list[str]:
    """Of a pretraining run's keys, those of the student's backbone, which the authors fine-tune. Otherwise all."""
    for role in "student.backbone.", "teacher.backbone.":
        if found := [key for key in keys if any(name.startswith(role) for name in spellings(key))]:
            return found
    return list(keys)


def their_name(key: str) -> str:
    """Our `key` as the authors name it if they have it, for a message."""
    module, _, tensor = key.rpartition(".")
    if module in _OUTSIDE_STAGES:
        return f"{_OUTSIDE_STAGES[module][0]}.{tensor}"
    side, stage, rest = module.split(".", 2)
    prefix = f"{side[:3]}.{side[:3]}{stage}"
    if rest in _IN_STAGE:
        name = next(name for name in _IN_STAGE[rest] if name.startswith("down" if side == "encoder" else "up"))
        return f"{prefix}.{name}.{tensor}"
    kind, block, *inner = rest.split(".")
    names = _IN_BLOCK.get(".".join([kind, "{}", *inner]))
    return key if names is None else f"{prefix}.block{block}.{names[0]}.{tensor}"


def _our_module(module: str, copied_stages: int) -> str | None:
    if _OURS.match(module):
        return module
    if not (match := re.match(_STAGE, module) or re.match(_COPIED_STAGE, module)):
        return _look_up(_OUTSIDE_STAGES, module)
    side, stage, rest = "decoder" if match["side"] == "dec" else "encoder", int(match["stage"]), module[match.end() :]
    if module.startswith("decoder."):
        stage = copied_stages - 1 - stage
    if block := re.fullmatch(r"block(?:s\.)?(\d+)\.(.+)", rest):
        name = _look_up(_IN_BLOCK, block[2])
        return name and f"{side}.{stage}.{name.format(block[1])}"
    name = _look_up(_IN_STAGE, rest)
    return name and f"{side}.{stage}.{name}"


def _look_up(table: dict[str, tuple[str, ...]], name: str) -> str | None:
    return next((ours for ours, theirs in table.items() if name in theirs), None)
