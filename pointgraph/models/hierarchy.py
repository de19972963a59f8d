"""A backbone's geometry, worked out before its features are."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol, Self

import torch
from torch import Tensor, nn

from pointgraph.geometry.voxels import Voxels
from pointgraph.inputs.tokens import Points, attribute, has_attributes, read_tokens
from pointgraph.layers.pooling import Pooled
from pointgraph.runtime.checks import describe


class Prepared(Protocol):
    """A pattern, or a convolution's table."""

    def to(self, device: torch.device | str) -> Self: ...

    def tensors(self) -> dict[str, Tensor]: ...

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> "Prepared": ...


def _named(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(f"{prefix}."): each for name, each in tensors.items() if name.startswith(f"{prefix}.")}


@dataclass
class Level:
    """The points of one stage."""

    voxels: Voxels | None
    """How the finer points pool into these, unless these are the input itself."""
    pos: Tensor
    batch: Tensor | None
    """Cloud ids, if the caller gave any."""
    parts: dict[str, Prepared | Tensor] = field(default_factory=dict)
    """What the stage's blocks need."""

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
        for name, part in self.parts.items():
            tensors |= {name: part} if isinstance(part, Tensor) else _named(name, part.tensors())
        return tensors

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> "Level":
        """A level of this build, from the `tensors` of any other."""
        parts = {
            name: tensors[name] if isinstance(part, Tensor) else part.with_tensors(_under(name, tensors))
            for name, part in self.parts.items()
        }
        voxels = None if self.voxels is None else Voxels(**_under("voxels", tensors))
        return Level(voxels, tensors["pos"], tensors["batch"], parts)


@dataclass(repr=False)
class Hierarchy:
    """All the voxels, graphs and windows of a backbone's call, as its `prepare` returns them.

    It holds no weights, so it can be built in a `DataLoader` worker, pickled, and used for any number of calls.
    """

    levels: list[Level]
    pos: Tensor
    """The input points' coordinates."""
    num_clouds: int
    settings: object
    """Those of the model that decided the levels."""

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Hierarchy":
        """The same on another device. It always blocks, but takes `non_blocking`, which PyG's `Data.to` passes."""
        levels = [level.to(device) for level in self.levels]
        return Hierarchy(levels, self.pos.to(device), self.num_clouds, self.settings)

    def tensors(self) -> dict[str, Tensor]:
        """The inputs, beside `x`, of a model that `to_onnx` has exported."""
        tensors = {"pos": self.pos.detach(), "clouds": torch.arange(self.num_clouds, device=self.pos.device)}
        for index, level in enumerate(self.levels):
            tensors |= _named(f"level{index}", level.tensors())
        return tensors

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> "Hierarchy":
        """A hierarchy of this build, from the `tensors` of any other. Only export may use it."""
        levels = [level.with_tensors(_under(f"level{index}", tensors)) for index, level in enumerate(self.levels)]
        return Hierarchy(levels, tensors["pos"], tensors["clouds"].shape[0], self.settings)

    def __repr__(self) -> str:
        sizes = [len(level.pos) for level in self.levels]
        return f"Hierarchy(points={len(self.pos)}, clouds={self.num_clouds}, levels={sizes})"


def read_prepared_input(
    x: Points | None, hierarchy: object, settings: object, channels: int, like: nn.Module | None = None
) -> Tensor:
    """The `(N, channels)` features in `x`, once they and the model's `settings` are known to suit `hierarchy`."""
    if not isinstance(hierarchy, Hierarchy):
        raise TypeError(f"`hierarchy` must be what the model's `prepare` returns, got {describe(hierarchy)}")
    if hierarchy.settings != settings:
        raise ValueError(f"`hierarchy` was prepared with {hierarchy.settings}, but this model has {settings}")
    count, device = hierarchy.pos.shape[0], hierarchy.pos.device
    if channels == 0 and (x is None or has_attributes(x)):
        return torch.empty(count, 0, device=device)
    read_tokens(x, channels, like=like if channels else None)
    rows = x if isinstance(x, Tensor) else attribute(x, "x")
    if rows is None or rows.dim() != 2 or rows.shape[0] != count:
        raise ValueError(f"`hierarchy` was prepared for {count} points, but `x` is {describe(rows)}")
    if rows.device != device:
        raise ValueError(f"`hierarchy` is on {device} but `x` is on {rows.device}; use its `to` method")
    return rows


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
