"""Neighbour search, sampling and normals. Every peer gets torch's number of threads, and builds its index each time."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch_geometric.nn as pyg
from torch import Tensor
from torch_geometric.utils import scatter

import pointgraph as pg
from benchmarks.inputs import cloud_ids, points
from benchmarks.timing import Contest

SMALL_CLOUDS = "1,000 clouds of 64 to 256"
SCANS = "tile", "sparse aerial", "terrestrial", "sweep", "room"
TIES: dict[str, Callable[[Tensor], Tensor]] = {
    "5% of them zero": lambda x: x * (torch.rand(len(x), 1) > 0.05),
    "all equal": torch.ones_like,
    "of sparse bits": lambda x: (x > 1.5).float(),
}


def _clouds(source: str) -> tuple[Tensor, Tensor | None, list[np.ndarray]]:
    if source != SMALL_CLOUDS:
        return points(source), None, [points(source).numpy()]
    batch = cloud_ids(1000, 64, 256)
    pos = torch.rand(len(batch), 3)
    return pos, batch, [part.numpy() for part in pos.split(batch.bincount().tolist())]


def knn(source: str, through_pyg: bool = False) -> Contest:
    import pykdtree.kdtree
    import pynanoflann

    (pos, batch, parts), threads = _clouds(source), torch.get_num_threads()

    def nanoflann(part: np.ndarray) -> tuple:
        tree = pynanoflann.KDTree(n_neighbors=16)
        tree.fit(part)
        return tree.kneighbors(part, n_jobs=threads)

    def edges(search: Callable[[np.ndarray], tuple]) -> Tensor:
        edge_index, first = np.empty((2, len(pos), 16), np.int64), 0
        for part in parts:
            np.add(search(part)[1], first, out=edge_index[0, first : first + len(part)], casting="unsafe")
            first += len(part)
        edge_index[1] = np.arange(len(pos))[:, None]
        return torch.from_numpy(edge_index).flatten(1)

    peers = {
        "pykdtree": partial(edges, lambda part: pykdtree.kdtree.KDTree(part).query(part, 16)),
        "pynanoflann": partial(edges, nanoflann),
    }
    pg.patch_pyg()
    knn_graph = pyg.knn_graph if through_pyg else pg.knn_graph
    return Contest(partial(knn_graph, pos, 16, batch, loop=True), peers, (2, None))


def radius(source: str, through_pyg: bool = False) -> Contest:
    """The radius is the median distance to the 16th neighbour, and the cap is 32."""
    import torch_cluster

    pos, batch, _ = _clouds(source)
    neighbor, point = pg.knn_graph(pos, 16, batch)[:, 15::16]
    arguments = pos, float((pos[neighbor] - pos[point]).norm(dim=1).median()), batch, True
    peer = partial(torch_cluster.radius_graph, *arguments, num_workers=torch.get_num_threads())
    pg.patch_pyg()
    radius_graph = pyg.radius_graph if through_pyg else pg.radius_graph
    return Contest(partial(radius_graph, *arguments), {"torch_cluster": peer}, (2, None))


def ball_query() -> Contest:
    """PointNet++'s first layer: 512 centres in each of 32 surfaces of 1,024 points. Most balls pass the cap of 32."""
    import torch_cluster

    pos, batch = torch.nn.functional.normalize(torch.randn(32 * 1024, 3)), torch.arange(32).repeat_interleave(1024)
    centres = pg.fps(pos, batch)
    arguments = pos, pos[centres], 0.4, batch, batch[centres], 32, torch.get_num_threads()
    pg.patch_pyg()
    peers = {"torch_cluster": partial(torch_cluster.radius, *arguments)}
    return Contest(partial(pyg.radius, *arguments), peers, (1, None))


def farthest(source: str) -> Contest:
    """One point in 16. The peer runs at several tree heights, and the fastest counts."""
    import fpsample

    pos, batch, parts = _clouds(source)

    def bucket(height: int) -> list:
        return [fpsample.bucket_fps_kdline_sampling(part, -(-len(part) // 16), height) for part in parts]

    peers = {f"fpsample, h = {height}": partial(bucket, height) for height in ((1, 3) if len(parts) > 1 else (5, 7, 9))}
    return Contest(partial(pg.fps, pos, batch, 1 / 16), peers, (1, None))


def features(channels: int) -> Contest:
    """A layer of DGCNN: 8 clouds of 1,024 points, and k = 20."""
    x, batch = torch.randn(8, 1024, channels), torch.arange(8).repeat_interleave(1024)
    peers = {"`cdist` and `topk`": lambda: torch.cdist(x, x).topk(20, largest=False)}
    target = 2 if channels <= 64 else 1.2
    return Contest(partial(pg.knn_graph, x.flatten(0, 1), 20, batch, loop=True), peers, (target, None))


def tied_features(make: Callable[[Tensor], Tensor], target: float | None = 0.67) -> Contest:
    """8,000 rows of 64 channels, and k = 16, beside the same search of distinct rows."""
    distinct = torch.randn(8000, 64)
    peers = {"ours, on distinct rows": partial(pg.knn_graph, distinct, 16)}
    return Contest(partial(pg.knn_graph, make(distinct), 16), peers, (target, None))


def nearly_tied_features() -> Contest:
    """The worst case: float32 cannot order half of the rows, so every distance is worked out in float64."""
    return tied_features(lambda x: x * torch.where(torch.rand(len(x), 1) > 0.5, 1, 1e-7), target=None)


def few_queries() -> Contest:
    pos = points(100_000)
    queries = pos[torch.randperm(len(pos))[:16]]
    peers = {"`cdist` and `topk`": lambda: torch.cdist(queries, pos).topk(2000, largest=False)}
    return Contest(partial(pg.knn, pos, queries, 2000), peers, (1, None))


def normals(source: str, count: int | None = None) -> Contest:
    """Planes through 16 points, facing upwards: in a whole scan, or in the `count` points around one of its points."""
    import open3d

    pos = points(source)
    if count is not None:
        pos = pos[pg.knn(pos, pos[len(pos) // 2, None], count)[1].sort().values]
    vectors, tensor = open3d.utility.Vector3dVector(pos.double().numpy()), open3d.core.Tensor(pos.numpy())

    def with_legacy_api() -> None:
        cloud = open3d.geometry.PointCloud(vectors)
        cloud.estimate_normals(open3d.geometry.KDTreeSearchParamKNN(16))
        cloud.orient_normals_to_align_with_direction()

    def with_tensor_api() -> None:
        cloud = open3d.t.geometry.PointCloud(tensor)
        cloud.estimate_normals(max_nn=16)
        cloud.orient_normals_to_align_with_direction()

    peers = {"Open3D": with_legacy_api, "Open3D's tensor API": with_tensor_api}
    return Contest(partial(pg.estimate_normals, pos), peers, (2, None))


def pooling(source: str, voxel_size: float) -> Contest:
    """The maximum of 64 channels, and the mean position."""
    from torch_cluster import grid_cluster
    from torch_scatter import scatter_max

    pos = points(source)
    x, ours = torch.randn(len(pos), 64, requires_grad=True), pg.VoxelPool(voxel_size)

    def peer(maximum: Callable[[Tensor], Tensor]) -> Tensor:
        index = grid_cluster(pos, torch.full((3,), voxel_size)).unique(return_inverse=True)[1]
        scatter(pos, index, reduce="mean")
        return maximum(index)

    peers = {
        "PyG": partial(peer, lambda index: scatter(x, index, reduce="max")),
        "torch_scatter": partial(peer, lambda index: scatter_max(x, index, dim=0)[0]),
    }
    return Contest(lambda: ours(x, pos).x, peers, (2, 2), [x])


CONTESTS: dict[str, Callable[[], Contest]] = {
    **{f"`knn_graph`, {name}": partial(knn, name) for name in (*SCANS, SMALL_CLOUDS)},
    "`knn_graph`, tile 2, PyG's after `patch_pyg`": partial(knn, "tile 2", through_pyg=True),
    **{f"`knn_graph`, 8 clouds of 1,024, {width} channels": partial(features, width) for width in (64, 256)},
    **{f"`knn_graph`, 8,000 feature rows, {name}": partial(tied_features, make) for name, make in TIES.items()},
    "`knn_graph`, 8,000 feature rows, half of them nearly zero": nearly_tied_features,
    "`knn`, 16 queries in 100,000 points, k = 2,000": few_queries,
    **{f"`radius_graph`, {name}": partial(radius, name) for name in ("tile", "sweep", SMALL_CLOUDS)},
    "`radius_graph`, tile 2, PyG's after `patch_pyg`": partial(radius, "tile 2", through_pyg=True),
    "`radius`, 32 clouds of 1,024, PyG's after `patch_pyg`": ball_query,
    **{f"`fps`, {name}": partial(farthest, name) for name in ("tile", "sweep", "room", SMALL_CLOUDS)},
    **{f"`estimate_normals`, {name}": partial(normals, name) for name in SCANS},
    **{f"`estimate_normals`, {count:,} points of a tile": partial(normals, "tile", count) for count in (1000, 10_000)},
    "`VoxelPool`, tile at 50 cm": partial(pooling, "tile", 0.5),
}
