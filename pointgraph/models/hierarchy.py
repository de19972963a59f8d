"""A backbone's geometry, worked out before its features are."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from pointgraph.geometry.points import as_points
from pointgraph.geometry.strides import StridedTaps
from pointgraph.geometry.taps import Taps
from pointgraph.geometry.voxels import Voxels
from pointgraph.layers.pooling import Pooled
from pointgraph.patterns import Pattern
from pointgraph.runtime.checks import check_device, describe, require
from pointgraph.runtime.devices import Movable


def _named(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(f"{prefix}."): each for name, each in tensors.items() if name.startswith(f"{prefix}.")}


def _require_equal(name: str, given: Tensor, prepared: Tensor) -> None:
    message = f"`hierarchy` was prepared for another `{name}` than the input has; prepare it for these points"
    check_device(name, given, prepared.device)
    if given.shape != prepared.shape:
        raise ValueError(message)
    require((given == prepared).all(), message)


@dataclass
class Level:
    """The points of one stage."""

    voxels: Voxels | None
    """How the finer points pool into these, unless these are the input itself."""
    pos: Tensor
    batch: Tensor | None
    """Cloud ids, if the caller gave any."""
    parts: dict[str, Pattern | Taps | StridedTaps | Tensor] = field(default_factory=dict)
    """What the stage's blocks need. A neighbourhood's pattern is under its key."""

    def unpool(self, x: Tensor) -> Tensor:
        """Give each of the finer points its voxel's row of `x`."""
        return x if self.voxels is None else self.voxels.unpool(x)

    def pooled(self, x: Tensor) -> Pooled:
        """These points with the features `x`."""
        if self.voxels is not None:
            return Pooled(x, self.pos, self.voxels.batch, self.voxels.index)
        rows = torch.arange(x.shape[0], device=x.device)
        return Pooled(x, self.pos, torch.zeros_like(rows) if self.batch is None else self.batch, rows)

    def to(self, device: torch.device | str) -> "Level":
        """The same on another device."""
        voxels = None if self.voxels is None else Voxels(*[tensor.to(device) for tensor in self.voxels])
        batch = None if self.batch is None else self.batch.to(device)
        return Level(voxels, self.pos.to(device), batch, {name: part.to(device) for name, part in self.parts.items()})

    def tensors(self) -> dict[str, Tensor]:
        """See `Hierarchy.tensors`."""
        tensors = {"pos": self.pos.detach(), "batch": self.pooled(self.pos).batch}
        if self.voxels is not None:
            tensors |= _named("voxels", self.voxels._asdict())
        for name, part in zip(self._names(), self.parts.values(), strict=True):
            tensors |= {name: part} if isinstance(part, Tensor) else _named(name, part.tensors())
        return tensors

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> "Level":
        """A level of this build, from the `tensors` of any other."""
        parts = {
            key: tensors[name] if isinstance(part, Tensor) else part.with_tensors(_under(name, tensors))
            for name, (key, part) in zip(self._names(), self.parts.items(), strict=True)
        }
        voxels = None if self.voxels is None else Voxels(**_under("voxels", tensors))
        return Level(voxels, tensors["pos"], tensors["batch"], parts)

    def _names(self) -> list[str]:
        """What each part is called in an exported file: its key, without the hash unless two share a name."""
        names = [key.partition("@")[0] for key in self.parts]
        return [name if names.count(name) == 1 else f"{name}_{place}" for place, name in enumerate(names)]


@dataclass(repr=False)
class Hierarchy(Movable):
    """All the voxels, graphs and windows of a backbone's call, as its `prepare` returns them.

    It holds no weights, so it can be built in a `DataLoader` worker, pickled, and used for any number of calls.
    """

    levels: list[Level]
    pos: Tensor
    """The input points' coordinates."""
    batch: Tensor | None
    num_clouds: int
    settings: object
    """Those of the model that decided the levels."""
    has_pos: bool
    """Whether the caller gave coordinates, and not only cells."""

    def check_fits(self, x: Tensor, pos: Tensor | None, batch: Tensor | None) -> None:
        """Refuse the features, and any coordinates and cloud ids, of other points."""
        count, device = self.pos.shape[0], self.pos.device
        if x.dim() != 2 or x.shape[0] != count:
            raise ValueError(f"`hierarchy` was prepared for {count} points, but `x` is {describe(x)}")
        if x.device != device:
            raise ValueError(f"`hierarchy` is on {device} but `x` is on {x.device}; use its `to` method")
        if pos is not None and self.has_pos:
            pos = as_points("pos", pos)
            # Mixed precision may have narrowed the input's coordinates since.
            narrower = min(pos.dtype, self.pos.dtype, key=lambda dtype: dtype.itemsize)
            _require_equal("pos", pos.to(narrower), self.pos.to(narrower))
        if batch is not None:
            _require_equal("batch", batch, batch.new_zeros(count) if self.batch is None else self.batch)

    def _on_device(self, device: torch.device) -> "Hierarchy":
        levels = [level.to(device) for level in self.levels]
        batch = None if self.batch is None else self.batch.to(device)
        return replace(self, levels=levels, pos=self.pos.to(device), batch=batch)

    def tensors(self) -> dict[str, Tensor]:
        """The inputs, beside `x`, of a model that `to_onnx` has exported."""
        tensors = {"pos": self.pos.detach(), "clouds": torch.arange(self.num_clouds, device=self.pos.device)}
        for index, level in enumerate(self.levels):
            tensors |= _named(f"level{index}", level.tensors())
        return tensors

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> "Hierarchy":
        """A hierarchy of this build, from the `tensors` of any other. Only export may use it."""
        levels = [level.with_tensors(_under(f"level{index}", tensors)) for index, level in enumerate(self.levels)]
        return Hierarchy(levels, tensors["pos"], None, tensors["clouds"].shape[0], self.settings, self.has_pos)

    def __repr__(self) -> str:
        sizes = [len(level.pos) for level in self.levels]
        return f"Hierarchy(points={len(self.pos)}, clouds={self.num_clouds}, levels={sizes})"


class _OnTensors(nn.Module):
    def __init__(self, model: nn.Module, hierarchy: Hierarchy, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names
        self.rebuild = hierarchy.with_tensors

    def forward(self, values: list[Tensor]) -> Tensor:
        tensors = dict(zip(self.names, values, strict=True))
        return self.model(tensors.get("x"), hierarchy=self.rebuild(tensors))


def to_onnx(model: nn.Module, x: Tensor | None, hierarchy: Hierarchy, path: str | os.PathLike[str]) -> None:
    """Export a backbone in eval mode, for any number of points and clouds. It needs `onnx` and `onnxscript`.

    The file's inputs are `"x"` and the `tensors()` of a hierarchy. It does not check their indices.

    Args:
        model: A module that is called as `model(x, hierarchy=hierarchy)` and returns a tensor.
        x: Example features, or `None` for a model that takes none.
        hierarchy: What `prepare` gave for their points.
        path: The file to write.
    """
    if any(module.training for module in model.modules()):
        raise ValueError("the model is in training mode; call `model.eval()` before exporting it")
    with torch.no_grad():
        model(x, hierarchy=hierarchy)  # The exporter would bury an error's message.
    tensors = hierarchy.tensors() if x is None else {"x": x, **hierarchy.tensors()}
    values = [tensor.detach().clone() for tensor in tensors.values()]  # Aliases would become one input.
    # A coordinate's or a feature's axis keeps its length.
    axes = [range(1 if value.is_floating_point() else value.dim()) for value in values]
    torch.onnx.export(
        _OnTensors(model, hierarchy, [*tensors]).eval(),
        (values,),
        path,
        input_names=[*tensors],
        output_names=["out"],
        dynamic_shapes=([dict.fromkeys(each, torch.export.Dim.AUTO) for each in axes],),
        external_data=False,
        verbose=False,
    )
