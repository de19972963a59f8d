"""What users would write without this library."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch_geometric.nn import MLP, MessagePassing, TransformerConv
from torch_geometric.utils import softmax, to_dense_batch

from benchmarks.timing import Call


class MessageAttention(MessagePassing):
    """`functional.attention` as PyG message passing."""

    def __init__(self) -> None:
        super().__init__("sum", node_dim=0)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, edge_index: Tensor) -> Tensor:
        return self.propagate(edge_index, query=query, key=key, value=value)

    def message(self, query_i: Tensor, key_j: Tensor, value_j: Tensor, index: Tensor, size_i: int) -> Tensor:
        logits = (query_i * key_j).sum(2) * query_i.shape[2] ** -0.5
        return softmax(logits, index, num_nodes=size_i)[:, :, None] * value_j


class ConvAttention(nn.Module):
    def __init__(self, dim: int, heads: int, features: int | None = None) -> None:
        super().__init__()
        self.conv = TransformerConv(dim, dim // heads, heads, edge_dim=features, bias=False, root_weight=False)
        self.proj = nn.Linear(dim, dim)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.proj(self.conv(x, edge_index))


class EdgeAttention(ConvAttention):
    """Its edge features are a `network` of the offsets."""

    def __init__(self, dim: int, heads: int, network: nn.Module, features: int) -> None:
        super().__init__(dim, heads, features)
        self.network = network

    def forward(self, x: Tensor, edge_index: Tensor, pos: Tensor) -> Tensor:
        return self.proj(self.conv(x, edge_index, self.network(pos[edge_index[0]] - pos[edge_index[1]])))


class PaddedAttention(nn.Module):
    """Global attention as `GPSConv` does it."""

    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(dim, heads, batch_first=True)

    def forward(self, x: Tensor, batch: Tensor) -> Tensor:
        dense, real = to_dense_batch(x, batch)
        return self.attention(dense, dense, dense, key_padding_mask=~real, need_weights=False)[0][real]


class LoopAttention(nn.Module):
    """One call of torch's fused attention for each cloud, whose sizes are known already."""

    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads, self.qkv, self.proj = heads, nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)

    def forward(self, x: Tensor, sizes: list[int]) -> Tensor:
        clouds = self.qkv(x).view(len(x), 3, self.heads, -1).split(sizes)
        outs = [
            scaled_dot_product_attention(*cloud.permute(1, 2, 0, 3)[:, None])[0].transpose(0, 1) for cloud in clouds
        ]
        return self.proj(torch.cat(outs).flatten(1))


class WindowAttention(LoopAttention):
    """Equal runs of a curve order that is known already. The last is filled up with repeats."""

    def forward(self, x: Tensor, order: Tensor, size: int) -> Tensor:
        filled = torch.cat([order, order[: -len(order) % size]])
        heads = self.qkv(x)[filled].view(-1, size, 3, self.heads, x.shape[1] // self.heads).permute(2, 0, 3, 1, 4)
        out = scaled_dot_product_attention(*heads).transpose(1, 2).reshape(-1, x.shape[1])
        return self.proj(torch.empty_like(x).index_copy(0, order, out[: len(x)]))


class Block(nn.Module):
    """`TransformerBlock` around another attention."""

    def __init__(self, kind: Callable[[int, int], nn.Module], dim: int, heads: int) -> None:
        super().__init__()
        self.norm1, self.attention, self.norm2 = nn.LayerNorm(dim), kind(dim, heads), nn.LayerNorm(dim)
        self.mlp = MLP([dim, 4 * dim, dim], act="gelu", norm=None)

    def forward(self, x: Tensor, *pattern: object) -> Tensor:
        x = x + self.attention(self.norm1(x), *pattern)
        return x + self.mlp(self.norm2(x))


class CrossBlock(Block):
    """`CrossAttentionBlock` around a bipartite `TransformerConv`."""

    def __init__(self, dim: int, heads: int) -> None:
        super().__init__(ConvAttention, dim, heads)
        self.norm_source = nn.LayerNorm(dim)

    def forward(self, x: tuple[Tensor, Tensor], edge_index: Tensor) -> Tensor:
        source, target = x
        target = target + self.attention((self.norm_source(source), self.norm1(target)), edge_index)
        return target + self.mlp(self.norm2(target))


def compiled(module: nn.Module, *arguments: object) -> Call:
    """A call of `module`, compiled for exactly these shapes, which is its fastest form."""
    torch.compiler.reset()
    fast = torch.compile(module, dynamic=False)
    return lambda: fast(*arguments)
