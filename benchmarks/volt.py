"""Volt, its strided convolutions, and prediction on large scans.

Volt's peer follows its authors' design, with `scaled_dot_product_attention` in FlashAttention's place: a linear over
all 125 cells of each patch, on the way down and on the way up. spconv gets torch's number of threads, although its
results are only reliable on one, and on a CPU it has no backward. Every call builds its own kernel map.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, pad, scaled_dot_product_attention
from torch_geometric.data import Data

from benchmarks.inputs import points
from benchmarks.timing import Contest, peak_megabytes
from pointgraph import PointTransformerV3, PointUNet
from pointgraph.geometry.strides import StridedTaps
from pointgraph.layers import InverseVoxelConv, StridedVoxelConv
from pointgraph.models.prediction import predict
from pointgraph.models.volt import Volt

SIDE, WIDTH, HEADS, DECODER_WIDTH, CLASSES = 5, 384, 6, 128, 20


def _named(**modules: nn.Module) -> nn.ModuleDict:
    return nn.ModuleDict(modules)


class DenseBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        norms = {name: nn.LayerNorm(WIDTH // HEADS) for name in ("q_norm", "k_norm")}
        self.attn = _named(qkv=nn.Linear(WIDTH, 3 * WIDTH), proj=nn.Linear(WIDTH, WIDTH), **norms)
        self.mlp = _named(fc1=nn.Linear(WIDTH, 4 * WIDTH), fc2=nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x: Tensor, phases: Tensor) -> Tensor:
        def turn(heads: Tensor) -> Tensor:
            return torch.view_as_real(torch.view_as_complex(heads.unflatten(3, (-1, 2))) * phases).flatten(3)

        query, key, value = self.attn.qkv(self.norm1(x)).view(1, len(x), 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        mixed = scaled_dot_product_attention(turn(self.attn.q_norm(query)), turn(self.attn.k_norm(key)), value)
        x = x + self.attn.proj(mixed[0].transpose(0, 1).flatten(1))
        return x + self.mlp.fc2(gelu(self.mlp.fc1(self.norm2(x))))


class DenseVolt(nn.Module):
    """Volt-S on one cloud, under its authors' keys."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        norm, unembed = partial(nn.BatchNorm1d, eps=1e-3), nn.Module()
        unembed.proj = nn.Linear(DECODER_WIDTH, SIDE**3 * DECODER_WIDTH, bias=False)
        unembed.bias = nn.Parameter(torch.zeros(DECODER_WIDTH))
        narrow = nn.Linear(WIDTH, DECODER_WIDTH, bias=False)
        self.tokenizer = _named(proj=nn.Linear(SIDE**3 * inputs, WIDTH))
        self.blocks = nn.ModuleList(DenseBlock() for _ in range(12))
        self.decoder = _named(
            pre=nn.Sequential(norm(WIDTH), nn.GELU(), narrow, norm(DECODER_WIDTH), nn.GELU()),
            unembed=unembed,
            post=nn.Sequential(norm(DECODER_WIDTH), nn.GELU()),
        )
        self.seg_heads = _named(Default=nn.Linear(DECODER_WIDTH, CLASSES))

    def forward(self, x: Tensor, cells: Tensor) -> Tensor:
        patches, parent = (cells // SIDE).unique(dim=0, return_inverse=True)
        place = parent * SIDE**3 + (cells % SIDE * cells.new_tensor([SIDE**2, SIDE, 1])).sum(1)
        x = x.new_zeros(len(patches) * SIDE**3, x.shape[1]).index_copy_(0, place, x)
        x = self.tokenizer.proj(x.view(len(patches), -1))
        rates = [torch.logspace(0, -2, pairs) for pairs in (12, 12, 8)]
        phases = (1j * torch.cat([*map(torch.outer, patches.float().t(), rates)], dim=1)).exp()
        for block in self.blocks:
            x = block(x, phases)
        x = self.decoder.unembed.proj(self.decoder.pre(x)).view(-1, DECODER_WIDTH).index_select(0, place)
        return self.seg_heads.Default(self.decoder.post(x + self.decoder.unembed.bias))


def _cells(scan: str, voxel_size: float) -> Tensor:
    """In no order, as the authors' sampling leaves them."""
    cells = (points(scan) / voxel_size).floor().long().unique(dim=0)
    return cells[torch.randperm(len(cells))]


def _volt(scan: str, voxel_size: float) -> Contest:
    cells, peer = _cells(scan, voxel_size), DenseVolt(6).eval()
    ours, x = Volt.from_checkpoint(peer.state_dict()), torch.randn(len(cells), 6)
    weights = [*ours.parameters(), *peer.parameters()]
    return Contest(partial(ours, x, cells=cells), {"its design on SDPA": partial(peer, x, cells)}, (2, 2), weights)


def _convolutions(scan: str, voxel_size: float, inputs: int, outputs: int, stride: int, is_back: bool) -> Contest:
    """The inverse takes the kernel map of the way down, on both sides."""
    from spconv import pytorch as spconv

    cells = _cells(scan, voxel_size)
    x, shape = torch.randn(len(cells), inputs), (cells.amax(0) + stride).tolist()
    sparse = partial(spconv.SparseConvTensor, x, pad(cells, (1, 0)).int(), shape, batch_size=1)
    their_down = spconv.SparseConv3d(inputs, outputs, stride, stride, indice_key="down")
    if not is_back:
        ours = partial(StridedVoxelConv(inputs, outputs, stride), x, cells)
        return Contest(ours, {"spconv": lambda: their_down(sparse())}, (2, None))
    with torch.no_grad():
        coarse = their_down(sparse())
    their_up = spconv.SparseInverseConv3d(outputs, inputs, stride, indice_key="down")
    ours = partial(InverseVoxelConv(outputs, inputs, stride), coarse.features, StridedTaps(cells, None, stride))
    return Contest(ours, {"spconv": partial(their_up, coarse)}, (2, None))


def _terrain(count: int) -> Data:
    return Data(x=torch.randn(count, 4), pos=points(count))


def _tiled(build: Callable[[], nn.Module], count: int) -> Contest:
    model, data = build().eval(), _terrain(count)
    return Contest(partial(predict, model, data, progress=False), {"one call": partial(model, data)}, (1 / 1.5, None))


CONTESTS: dict[str, Callable[[], Contest]] = {
    "Volt-S, room at 10 cm": partial(_volt, "room", 0.1),
    "Volt-S, sweep at 5 cm": partial(_volt, "sweep", 0.05),
    **{
        f"`{name}`, {scan} at {centimetres} cm, stride {stride}, {fine} and {coarse} channels": partial(
            _convolutions, scan, centimetres / 100, fine, coarse, stride, name == "InverseVoxelConv"
        )
        for name in ("StridedVoxelConv", "InverseVoxelConv")
        for scan, centimetres, stride, fine, coarse in [
            ("room", 2, 2, 32, 64),
            ("room", 2, 2, 128, 256),
            ("room", 2, 5, 6, 384),
            ("room", 2, 5, 128, 128),
            ("sweep", 5, 2, 32, 64),
        ]
    },
    "`predict`, `PointUNet` on 1,000,000 points": partial(_tiled, partial(PointUNet, 4, 8, 0.2), 1_000_000),
    "`predict`, LitePT-S on 300,000 points": partial(
        _tiled, partial(PointTransformerV3, 4, 8, 0.1, variant="litept"), 300_000
    ),
}


def figures() -> Iterator[tuple[str, str]]:
    model = PointUNet(4, 8, 0.2, (16, 32), 1)
    for count in 2_000_000, 8_000_000:
        megabytes = peak_megabytes(partial(predict, model, _terrain(count), progress=False))
        yield (
            f"`predict` on {count:,} points, beyond its input and result",
            f"{megabytes - count * 8 * 4 / 1e6:,.0f} MB",
        )
