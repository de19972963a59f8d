"""Farthest-point sampling."""

from numbers import Real

import torch
from torch import Tensor
from torch.nn.functional import pad

from pointgraph import kernels
from pointgraph.geometry import cluster, plain
from pointgraph.geometry.points import check_and_read, read_points, widest
from pointgraph.inputs.clouds import Clouds, Layout
from pointgraph.kernels.errors import KernelError
from pointgraph.kernels.operands import Sampling
from pointgraph.runtime.checks import INDEX_DTYPES, MAX_INDEX, check_count, describe
from pointgraph.runtime.operators import index_operator, unknown_size


def fps(
    src: Tensor | None = None,
    batch: Tensor | None = None,
    ratio: Tensor | float | None = None,
    random_start: bool = True,
    batch_size: int | None = None,
    ptr: Tensor | list[int] | None = None,
    *,
    x: Tensor | None = None,
    num_samples: Tensor | int | None = None,
    backend: str = "builtin",
) -> Tensor:
    """Sample each cloud by repeatedly taking the point farthest from those already taken.

    Args:
        src: `(N, D)` points.
        batch: `(N,)` cloud ids, in any order.
        ratio: Share of each cloud to take, rounded up: a number or one for each cloud. The default is 0.5.
        random_start: Start from a random point, drawn from torch's generator, instead of each cloud's first.
        batch_size: Number of clouds, if known.
        ptr: Boundaries of consecutive clouds, in place of `batch`.
        x: PyG's name for `src`.
        num_samples: Points to take, in place of `ratio`: a count or one for each cloud. A smaller cloud gives all
            of its points.
        backend: `"builtin"` or `"torch_cluster"`.

    Returns:
        Rows of `src`, cloud by cloud in the order taken. Ties go to the lowest row, and no row repeats.

    Example:
        >>> fps(torch.tensor([[0.0], [1.0], [5.0], [3.0]]), num_samples=3, random_start=False).tolist()
        [0, 2, 3]
    """
    cluster.check_backend(backend)
    if (src is None) == (x is None):
        raise TypeError("pass the points once, as `src` or as `x`")
    name, given = ("src", src) if x is None else ("x", x)
    given = given.flatten(1) if isinstance(given, Tensor) and given.dim() > 2 else given
    points, clouds = read_points(given, batch, batch_size, (name, "batch"))
    if ptr is not None:
        clouds = _clouds_between(torch.as_tensor(ptr, device=points.device), points.shape[0])
    layout, dtype = clouds.layout, given.dtype if isinstance(given, Tensor) else points.dtype
    counts = _sample_counts(sizes := layout.ptr.diff(), ratio, num_samples, dtype)
    starts = torch.randint_like(sizes, 2**62) % sizes.clamp(min=1) if random_start else None
    return farthest_points(points, *layout, counts, starts, backend, name)[0]


@index_operator(lambda points, ptr, *_: [ptr.new_empty(unknown_size())])
def farthest_points(
    points: Tensor, ptr: Tensor, order: Tensor | None, counts: Tensor, starts: Tensor | None, backend: str, name: str
) -> list[Tensor]:
    """`counts[b]` rows of each cloud `b`, from its `starts[b]`-th or its first."""
    points, layout = widest(points), Layout(ptr, order)
    total, longest = map(int, check_and_read({name: points}, counts.sum(), pad(ptr.diff(), (0, 1)).max()))
    if not total:
        return [counts.new_empty(0)]
    if backend == "torch_cluster":
        return [cluster.farthest_points(points, Clouds.from_layout(layout, len(points)), counts, starts is not None)]
    return [
        _builtin_sampling(
            Sampling(points, layout, torch.zeros_like(counts) if starts is None else starts, counts, total, longest)
        )
    ]


def _builtin_sampling(request: Sampling) -> Tensor:
    points, layout, starts, counts, total, longest = request
    if kernel := kernels.find(kernels.sampling, points):
        try:
            if (rows := kernel.farthest_points(request)) is not None:
                return rows
        except KernelError as error:
            error.warn()
    if points.device.type == "cpu":
        return plain.farthest_points(request)
    # Each sample depends on the last, so a large cloud gains more from the CPU's tree than from an accelerator.
    on_host = Sampling(points.cpu().double(), layout.cpu(), starts.cpu(), counts.cpu(), total, longest)
    return _builtin_sampling(on_host).to(points.device)


def _clouds_between(ptr: Tensor, num_rows: int) -> Clouds:
    if ptr.dtype not in INDEX_DTYPES or ptr.dim() != 1 or not len(ptr):
        raise TypeError(f"`ptr` must be a vector of integers, got {describe(ptr)}")
    if ptr[0] != 0 or ptr[-1] != num_rows or (ptr.diff() < 0).any():
        raise ValueError(f"`ptr` must rise from 0 to the number of points, {num_rows}")
    return Clouds(torch.repeat_interleave(ptr.diff()), num_rows, ptr.device, len(ptr) - 1)


def _sample_counts(
    sizes: Tensor, ratio: Tensor | float | None, num_samples: Tensor | int | None, dtype: torch.dtype
) -> Tensor:
    def per_cloud(name: str, value: Tensor) -> Tensor:
        if value.dim() > 1 or (value.numel() != 1 and value.numel() != len(sizes)):
            raise ValueError(
                f"`{name}` must be one number or one for each of {len(sizes)} clouds, got {describe(value)}"
            )
        return value.to(sizes.device)

    if num_samples is None:
        if not isinstance(ratio, (Real, Tensor, type(None))):
            raise TypeError(f"`ratio` must be a number or a tensor, got {describe(ratio)}")
        ratio = 0.5 if ratio is None else ratio
        if not (((ratio > 0) & (ratio <= 1)).all() if isinstance(ratio, Tensor) else 0 < ratio <= 1):
            raise ValueError(f"`ratio` must be above 0 and at most 1, got {ratio}; counts go in `num_samples`")
        if not isinstance(ratio, Tensor):  # Rounded as in torch_cluster, so that the counts agree.
            ratio = sizes.new_full((), float(ratio), dtype=torch.promote_types(dtype, torch.float32))
        return (sizes.float() * per_cloud("ratio", ratio)).ceil().long().minimum(sizes)
    if ratio is not None:
        raise ValueError("pass `ratio` or `num_samples`, not both")
    if not isinstance(num_samples, Tensor):
        return sizes.clamp(max=min(check_count("num_samples", num_samples, 0), MAX_INDEX))
    if num_samples.dtype not in INDEX_DTYPES or (num_samples < 0).any():
        raise ValueError(f"`num_samples` must hold integers of zero or more, got {describe(num_samples)}")
    return sizes.minimum(per_cloud("num_samples", num_samples))
