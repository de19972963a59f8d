"""Keeping the attributes of a `Data` with their points, edges and faces.

PyG goes by parts of their names, and so takes LAS's `edge_of_flight_line` for an attribute of edges. Here lengths
decide, and names only settle ties.
"""

import copy
import re
import warnings
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Batch, Data
from torch_geometric.typing import TensorFrame

from pointgraph.geometry.points import as_points
from pointgraph.inputs.clouds import Clouds

Kind = Literal["point", "edge", "face"]
_MOST_CORNERS = 4  # Of a face: a quadrilateral or a tetrahedron.
_USUAL_EDGE_NAME = re.compile(r"^e_id$|(^|_)edge_(attr|feat|id|label|length|shift|time|type|vec|weight)")


class _Owner(NamedTuple):
    """What an attribute has one entry for, and along which axis."""

    kind: Kind
    axis: int


def positions(data: Data) -> Tensor:
    """`data.pos`, which must be there."""
    if getattr(data, "pos", None) is None:
        raise ValueError("this transform needs coordinates in `data.pos`")
    return data.pos


def refuse_batch(data: Data) -> None:
    """A `Batch` records where each cloud's rows and edges lie, and that record would go stale."""
    if isinstance(data, Batch):
        raise TypeError("apply this transform to each Data object before batching, for example in the dataset")


def for_each_cloud(function: Callable[[Tensor], Tensor], data: Data) -> Tensor:
    """`function` of the coordinates of each cloud in `data.batch`. It gives a value for each point."""
    pos = positions(data)
    clouds = Clouds(data.batch, len(as_points("pos", pos)), pos.device)
    if clouds.count <= 1:
        return function(pos)
    layout, sizes = clouds.layout, clouds.sizes
    values = torch.cat([function(cloud) for cloud in layout.sort(pos).split(sizes[sizes > 0].tolist())])
    return values if layout.order is None else values[layout.order.argsort()]


def replace_graph(data: Data, edge_index: Tensor) -> Data:
    """Set the edges. The old ones' attributes go with them, as `edge_attr` does in PyG's transforms."""
    counts = _counts(data)
    for key, value in data.to_dict().items():
        # A length can equal the number of edges by chance, so the name has to say so too.
        if "edge" in key and key != "edge_index":
            owner = _find_owner(data, key, value, counts)
            if key == "edge_attr" or (owner is not None and owner.kind == "edge"):
                del data[key]
    data.edge_index = edge_index
    return data


def select_points(data: Data, rows: Tensor) -> Data:
    """Only the points `rows`, in that order, with the edges and faces among them."""
    counts, out = _counts(data), copy.copy(data)
    new_rows = rows.new_full((counts["point"],), -1).scatter_(0, rows, torch.arange(len(rows), device=rows.device))
    kept: dict[Kind, Tensor] = {"point": rows}
    attributes = data.to_dict()
    for kind, key in _connections(data).items():
        corners = new_rows.to(data[key].device)[attributes.pop(key)]
        kept[kind] = (corners >= 0).all(0).nonzero()[:, 0]
        out[key] = corners.index_select(1, kept[kind])

    def select(key: str, value: object) -> object:
        if isinstance(value, dict):
            selected = copy.copy(value)
            selected.update({name: select(str(name), each) for name, each in value.items()})
            return selected
        if isinstance(value, Tensor) and _is_adjacency(key, value, counts["point"]):
            return _take(_take(value, rows, 0), rows, 1)
        owner = _find_owner(data, key, value, counts)
        return value if owner is None else _take(value, kept[owner.kind], owner.axis)

    for key, value in attributes.items():
        out[key] = len(rows) if key == "num_nodes" else select(key, value)
    if isinstance(data.batch, Tensor) and _are_bounds(attributes.get("ptr"), data.batch):
        out.ptr = Clouds(out.batch, len(rows), rows.device, len(data.ptr) - 1).layout.ptr
    return out


def _connections(data: Data) -> dict[Kind, str]:
    """The attributes whose columns list points. An attribute of the points may be called `face` too."""
    keys: dict[Kind, str] = {"edge": "edge_index"} if "edge_index" in data else {}
    if len(shape := _shape(data.get("face"))) == 2 and (shape[0] <= _MOST_CORNERS or shape[0] != len(data.pos)):
        keys["face"] = "face"
    return keys


def _counts(data: Data) -> dict[Kind, int]:
    counts: dict[Kind, int] = {"point": len(positions(data))}
    return counts | {kind: data[key].shape[1] for kind, key in _connections(data).items()}


def _shape(value: object) -> tuple[int, ...]:
    """Empty for whatever `_take` cannot index."""
    if isinstance(value, (list, tuple, TensorFrame)):
        return (len(value),)
    return tuple(getattr(value, "shape", ())) if hasattr(value, "take") else ()


def _is_adjacency(key: str, value: Tensor, num_points: int) -> bool:
    is_named_so = key in ("adj", "adj_t") or ("adj" in key and value.layout != torch.strided)
    return is_named_so and value.shape[:2] == (num_points, num_points)


def _are_bounds(ptr: object, batch: Tensor) -> bool:
    return isinstance(ptr, Tensor) and ptr.dim() == 1 and ptr.diff().tolist() == batch.bincount().tolist()


def _find_owner(data: Data, key: str, value: object, counts: dict[Kind, int]) -> _Owner | None:
    """`None` for an attribute of the whole cloud."""
    shape, batching_axis = _shape(value), data.__cat_dim__(key, value)
    if not shape or batching_axis is None:
        return None
    batching_axis = batching_axis % len(shape) if isinstance(batching_axis, int) else 0
    # PyG batches along the last axis a `face` and whatever has "index" in its name, be it `(N, C)`.
    for axis in (0, batching_axis) if "index" in key or key == "face" else (batching_axis,):
        fitting = {kind for kind, count in counts.items() if count == shape[axis]}
        if "edge" in fitting and _USUAL_EDGE_NAME.search(key):
            return _Owner("edge", axis)
        if "point" in fitting:
            if "edge" in fitting and shape[axis] and key.startswith("edge_") and key != "edge_of_flight_line":
                _warn_of_tie(key)
            return _Owner("point", axis)
        if "face" in fitting and "face" in key.split("_"):
            return _Owner("face", axis)
        if "edge" in fitting and key != "y":  # A cloud's labels can be as many as its edges by chance.
            return _Owner("edge", axis)
    return None


def _warn_of_tie(key: str) -> None:
    warnings.warn(
        f"there are as many edges as points, and `{key}` is taken for an attribute of the points; "
        "if it is one of the edges, start its name with `edge_attr`",
        stacklevel=2,
    )


def _take(value: object, index: Tensor, axis: int) -> object:
    if isinstance(value, Tensor):
        if value.layout == torch.strided:  # `index_select` refuses the unsigned types of LAS's fields.
            return value.movedim(axis, 0)[index.to(value.device)].movedim(0, axis).contiguous()
        return value.to_sparse_coo().index_select(axis, index.to(value.device)).to_sparse(layout=value.layout)
    if isinstance(value, (list, tuple)):
        entries = [value[place] for place in index.tolist()]
        return entries if isinstance(value, list) else tuple(entries)
    if hasattr(value, "take"):  # NumPy's and pandas' arrays.
        return value.take(index.numpy(force=True), axis=axis)
    return value[index]  # type: ignore[index]
