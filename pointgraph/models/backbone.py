"""What all backbones share: reading a call, preparing its geometry, running on that, saving and loading."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, NamedTuple, Self, cast

import torch
from torch import Tensor, nn
from torch_geometric.data import Data

from pointgraph.inputs import sharing
from pointgraph.inputs.clouds import Clouds
from pointgraph.inputs.tokens import Points, attribute, cloud_count, features, has_attributes, read_tokens
from pointgraph.layers import TransformerBlock
from pointgraph.layers.point_input import read_point_input
from pointgraph.layers.pooling import Pooled
from pointgraph.layers.resolvers import reset
from pointgraph.models import prediction, pretrained, saving
from pointgraph.models.config import recording
from pointgraph.models.hierarchy import Hierarchy, Level
from pointgraph.models.preprocessing import Preprocessing
from pointgraph.models.weights import Parts
from pointgraph.patterns import Pattern
from pointgraph.patterns.serialized import read_cells
from pointgraph.runtime.checks import check_device, describe
from pointgraph.runtime.devices import outside_inference_mode

_INTEGERS = torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8
_Places = tuple[Tensor | None, Tensor | None, int | None, Tensor | None]
"""A call's `pos`, `batch`, `batch_size` and `cells`."""


class Step(NamedTuple):
    """Modules that share a learning rate under layer-wise decay."""

    modules: list[nn.Module]
    counts: bool = True
    """Whether it is the stem or a block. A projection between stages is not."""


def block_steps(module: nn.Module) -> list[Step]:
    """A step for each block in `module`."""
    return [Step([block]) for block in module.modules() if isinstance(block, TransformerBlock)]


class Backbone(nn.Module, ABC):
    """A model on a hierarchy of voxels. A subclass holds its modules, and says how to build its levels and run them."""

    in_channels: int
    voxel_size: float
    grid: object
    """The settings that decide the voxels. A hierarchy must have been prepared with equal ones."""
    config: dict[str, object]
    """The constructor's arguments: `type(model)(**model.config)` builds the same architecture."""
    preprocessing: Preprocessing | None = None
    """What `preprocess` does. It is saved with the model, like the next two."""
    class_names: tuple[str, ...] | list[str] | None = None
    """A name for each output."""
    license: str | None = None
    """That of the weights which the model was loaded from."""
    changeable_parts: ClassVar[Parts] = {}
    """The modules that start afresh when stored weights are loaded with another value of a constructor argument."""

    def __init_subclass__(cls, **keywords: object) -> None:
        super().__init_subclass__(**keywords)
        if "__init__" in vars(cls):
            cls.__init__ = recording(cls.__init__)  # type: ignore[method-assign]

    def reset_parameters(self) -> None:
        """Initialise the model afresh."""
        reset(*self.children())

    @classmethod
    def from_pretrained(cls, source: str | os.PathLike[str], **changes: object) -> Self:
        """Load a model, in eval mode. No code in a file runs.

        Args:
            source: A name from `list_pretrained()`, a folder that `save_pretrained` wrote, or a Hugging Face
                repository that holds one.
            **changes: Keywords of the constructor. The parts that they add or reshape start afresh, and are logged:
                the head for `out_channels`, the stem for `in_channels`, and the decoder with the head for
                `decoder_channels`. Any other weight that does not fit is an error.
        """
        return pretrained.load(cls, source, changes)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write `config.json` and `model.safetensors`. A save that fails leaves the earlier one whole.

        An argument that JSON cannot hold, such as a function, is recorded by name: give it to `from_pretrained` again.
        """
        saving.save(self, Path(folder))

    def preprocess(self, data: Data) -> Data:
        """A new `Data` whose `x` and `pos` are what this model's weights expect. See `Preprocessing`."""
        if self.preprocessing is None:
            raise ValueError("this model has no `preprocessing`: load one by name, or set it to a `Preprocessing`")
        return self.preprocessing(data, next(self.parameters()).dtype)

    def predict(
        self, data: Data, views: int = 1, *, max_voxels: int = prediction.MAX_VOXELS, progress: bool = True
    ) -> Tensor:
        """The model's rows in eval mode for a scan of any size. Each tile runs on the model's device.

        All tiles lie on one voxel grid, and each has the nearest points around it as context.

        Args:
            data: A `Data` or a `Batch`, whose clouds are kept apart. Without `x`, `preprocess` is applied first.
            views: Test-time augmentation: the mean over this many turns about the vertical, evenly spaced. Columns
                of `x` that repeat `data.pos` or `data.normal` turn too.
            max_voxels: Most voxels in a tile, before its context. It bounds the memory.
            progress: Show a progress bar once a second has passed.

        Returns:
            `(N, C)` rows in the order of `data`, on its device.
        """
        return prediction.predict(self, data, views, max_voxels=max_voxels, progress=progress)

    @outside_inference_mode
    def prepare(
        self,
        pos: Points | None = None,
        batch: Tensor | None = None,
        batch_size: int | None = None,
        *,
        cells: Tensor | None = None,
    ) -> Hierarchy:
        """Do all the geometry of a call, for `model(x, hierarchy=...)`. `pos` may be a `Data`. It reads no weight."""
        data, pos = (pos, None) if has_attributes(pos) else (None, cast(Tensor | None, pos))
        return self._read_points(data, (pos, batch, batch_size, cells), is_kept=True)[1]

    def forward(
        self,
        x: Points | None,
        pos: Tensor | None = None,
        batch: Tensor | None = None,
        batch_size: int | None = None,
        *,
        cells: Tensor | None = None,
        hierarchy: Hierarchy | None = None,
        return_stages: bool = False,
    ) -> Tensor | list[Tensor]:
        """Apply the model.

        Args:
            x: `(N, in_channels)` features, a `Data` or a `Batch`.
            pos: `(N, D)` coordinates.
            batch: `(N,)` cloud ids, in any order.
            batch_size: Number of clouds, if the last ones are empty.
            cells: `(N, 3)` integers from 0 up: each point's voxel. Without `pos`, points lie at their voxels' centres.
            hierarchy: What `prepare` returned, in place of the last four.
            return_stages: For a decoder: return a list that ends with each stage's features, finest first.
        """
        rows, hierarchy = self._read(x, (pos, batch, batch_size, cells), hierarchy)
        if return_stages:
            return sharing.current().call(self._stages, False, rows, hierarchy)
        return sharing.current().call(self._forward, False, rows, hierarchy)

    def features(
        self,
        x: Points | None,
        pos: Tensor | None = None,
        batch: Tensor | None = None,
        *,
        cells: Tensor | None = None,
        hierarchy: Hierarchy | None = None,
    ) -> list[Pooled]:
        """Every stage's points and features, finest first. Each one's `unpool` leads to the points before it."""
        rows, hierarchy = self._read(x, (pos, batch, None, cells), hierarchy)
        stages = sharing.current().call(self._stages, False, rows, hierarchy)[-len(hierarchy.levels) :]
        count = None if hierarchy.batch is None else hierarchy.num_clouds
        return [level.pooled(out).with_count(count) for level, out in zip(hierarchy.levels, stages, strict=True)]

    @abstractmethod
    def _stem(self) -> nn.Module:
        """The module that reads the input features."""

    @abstractmethod
    def _levels(self, pos: Tensor, clouds: Clouds, cells: Tensor | None, is_kept: bool) -> list[Level]:
        """Each stage's geometry, for one call unless it `is_kept`."""

    @abstractmethod
    def _stages(self, x: Tensor, hierarchy: Hierarchy) -> list[Tensor]: ...

    @abstractmethod
    def _forward(self, x: Tensor, hierarchy: Hierarchy) -> Tensor: ...

    def _steps(self) -> Iterator[Step]:
        """The modules before the head, in the order in which they run."""
        yield Step([self._stem()])
        yield from block_steps(self)

    def _centres(self, cells: Tensor) -> Tensor:
        """The coordinates of points that came as cells alone."""
        return (cells + 0.5) * self.voxel_size

    def _read(self, x: Points | None, places: _Places, hierarchy: Hierarchy | None) -> tuple[Tensor, Hierarchy]:
        """A call's features and their geometry, which is worked out unless it was given."""
        if hierarchy is None:
            return self._read_points(x, places, is_kept=False)
        if any(each is not None for each in places):
            raise ValueError("`hierarchy` holds `pos`, `batch` and `cells`: pass those to `prepare`, or leave them out")
        if not isinstance(hierarchy, Hierarchy):
            raise TypeError(f"`hierarchy` must be what the model's `prepare` returns, got {describe(hierarchy)}")
        if hierarchy.settings != self.grid:
            raise ValueError(f"`hierarchy` was prepared with {hierarchy.settings}, but this model has {self.grid}")
        if self.in_channels == 0 and not isinstance(x, Tensor):
            rows = torch.empty(hierarchy.pos.shape[0], 0, device=hierarchy.pos.device)
        else:
            read_tokens(x, self.in_channels, like=self._stem() if self.in_channels else None)
            rows = features(cast(Points, x))
        hierarchy.check_fits(rows, attribute(x, "pos"), attribute(x, "batch"))
        return rows, hierarchy if (count := cloud_count(x)) is None else replace(hierarchy, num_clouds=count)

    def _read_points(self, x: Points | None, places: _Places, is_kept: bool) -> tuple[Tensor, Hierarchy]:
        """The features, which a hierarchy that `is_kept` does without, and a new hierarchy."""
        given_pos, (batch, batch_size, cells) = attribute(x, "pos", places[0]), places[1:]
        if cells is not None and getattr(cells, "dtype", None) not in _INTEGERS:
            raise TypeError(f"`cells` must be a tensor of integers, got {describe(cells)}")
        cells = None if cells is None else read_cells("cells", cells)
        pos = self._centres(cells) if given_pos is None and cells is not None else given_pos
        channels = 0 if is_kept else self.in_channels
        rows, pos, clouds = read_point_input(x, pos, batch, channels, batch_size, like=self._stem())
        if cells is not None:
            check_device("cells", cells, pos.device)
            if cells.shape[0] != pos.shape[0]:
                raise ValueError(f"`cells` must have a row for each of {pos.shape[0]} points, got {describe(cells)}")
        if is_kept:  # The caller may change its tensors later.
            pos, clouds = pos.clone(), clouds.copy_to(pos.device)
        levels, batch = self._levels(pos, clouds, cells, is_kept), None if clouds.is_single else clouds.batch
        return rows, Hierarchy(levels, pos, batch, _count_clouds(clouds, levels[0]), self.grid, given_pos is not None)


def from_pretrained(source: str | os.PathLike[str], **changes: object) -> Backbone:
    """`Backbone.from_pretrained`, on whichever of our backbones `source` holds."""
    return Backbone.from_pretrained(source, **changes)


def _count_clouds(clouds: Clouds, level: Level) -> int:
    """Without another host sync, if one of the level's patterns has read the ids."""
    for each in clouds, *[part.query_clouds for part in level.parts.values() if isinstance(part, Pattern)]:
        if (count := each.count_if_known(may_wait=False)) is not None:
            return count
    return clouds.count
