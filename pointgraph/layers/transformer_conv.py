"""PyG's `TransformerConv` on the fused kernel."""

from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor
from torch_geometric.nn.aggr import SumAggregation
from torch_geometric.utils import is_sparse, is_torch_sparse_tensor

from pointgraph.checks import check_device, check_float_tensor, describe
from pointgraph.clouds import Clouds
from pointgraph.layers.chain import apply_chain, linear_weight
from pointgraph.layers.edge_features import add_edge_values, edge_queries
from pointgraph.layers.heads import split_heads
from pointgraph.ops.attention.dispatch import attend
from pointgraph.ops.attention.request import Request
from pointgraph.patterns import Graph
from pointgraph.patterns.edges import read_edge_index
from pointgraph.patterns.masks import read_mask
from pointgraph.tokens import read_tokens

_MESSAGE_HOOKS = [
    f"_{step}_forward_{when}hooks" for step in ("propagate", "message", "aggregate") for when in ("", "pre_")
]


def _read_nodes(x: Any, linear: Any) -> Clouds:
    """One side of the graph. A linear that has not learned its width yet takes any."""
    sized = linear.in_channels > 0
    tokens = read_tokens(
        check_float_tensor("x", x), linear.in_channels if sized else None, like=linear if sized else None
    )
    if tokens.dense_shape is not None:
        raise ValueError(f"`x` must have shape (N, C), got {tuple(x.shape)}")
    return tokens.clouds


# PyG caches generated `propagate` code by class name, so this class must not share its parent's.
class FusedTransformerConv(pyg.TransformerConv):
    """`torch_geometric.nn.TransformerConv`, with its arguments, checkpoints and results, on the fused kernel.

    It is exported as `TransformerConv`, and also takes a prepared `Graph` as `edge_index`. Message passing hooks,
    `Explainer`, sparse adjacency matrices and an `aggr` other than a sum are left to the parent.

    Example:
        >>> from pointgraph import TransformerConv
        >>> TransformerConv(8, 16, heads=2)(torch.randn(3, 8), torch.tensor([[0, 1], [1, 2]])).shape
        torch.Size([3, 32])
    """

    def forward(
        self, x: Any, edge_index: Any, edge_attr: Tensor | None = None, return_attention_weights: bool | None = None
    ) -> Any:
        """See `torch_geometric.nn.TransformerConv.forward`."""
        source, target = x if isinstance(x, (tuple, list)) and len(x) == 2 else (x, x)
        if is_torch_sparse_tensor(edge_index) and edge_index.shape[:2] != (shape := (len(target), len(source))):
            raise ValueError(f"a sparse `edge_index` must be a {shape} adjacency matrix, got {describe(edge_index)}")
        if self._needs_messages(edge_index, edge_attr):
            edge_index = edge_index.edge_index if isinstance(edge_index, Graph) else edge_index
            return super().forward(x, edge_index, edge_attr, return_attention_weights)
        graph = self._read_graph(edge_index, _read_nodes(source, self.lin_key), _read_nodes(target, self.lin_query))
        inputs = (target, self.lin_query), (source, self.lin_key), (source, self.lin_value)
        query, key, value = (split_heads(apply_chain(rows, lin)[0], self.heads) for rows, lin in inputs)
        need_weights = isinstance(return_attention_weights, bool)  # As in the parent, even `False` asks for them.
        dropout_p = self.dropout if self.training else 0.0
        request = Request(query, key, value, graph, self.out_channels**-0.5, dropout_p, need_weights=need_weights)
        if self.lin_edge is not None:
            features = self._read_features(edge_attr, graph).to(query.dtype)
            weight = linear_weight(self.lin_edge, features)
            request = request._replace(edge_query=edge_queries(query, weight), edge_attr=features)
        out, edge_out, weights = attend(request)
        out = out if edge_out is None else add_edge_values(out, edge_out, weight)
        out = self._add_root(out.flatten(1) if self.concat else out.mean(dim=1), target)
        if not need_weights or weights is None:
            return out
        return out, (graph.edge_index if isinstance(edge_index, Graph) else edge_index, weights.to(query.dtype))

    def _needs_messages(self, edge_index: Any, edge_attr: Tensor | None) -> bool:
        sparse = is_sparse(edge_index)
        adds_raw_features = edge_attr is not None and self.lin_edge is None
        customised = (
            type(self).message is not pyg.TransformerConv.message or type(self.aggr_module) is not SumAggregation
        )
        observed = self.explain or any(len(getattr(self, hooks)) for hooks in _MESSAGE_HOOKS)
        return bool(sparse or adds_raw_features or customised or observed)

    def _read_graph(self, edge_index: Any, sources: Clouds, targets: Clouds) -> Graph:
        if self.flow == "target_to_source":
            edges = (
                edge_index.edge_index if isinstance(edge_index, Graph) else read_edge_index("edge_index", edge_index)
            )
            edge_index = edges.flip(0)
        elif not isinstance(edge_index, Graph):
            edge_index = read_edge_index("edge_index", edge_index)
        graph = read_mask("edge_index", edge_index, targets, sources, self.heads)
        assert isinstance(graph, Graph)
        return graph

    def _read_features(self, edge_attr: Any, graph: Graph) -> Tensor:
        width, shape = self.lin_edge.in_channels, check_float_tensor("edge_attr", edge_attr).shape
        if len(shape) != 2 or shape[0] != graph.num_edges or (width > 0 and shape[1] != width):
            raise ValueError(f"`edge_attr` must have shape ({graph.num_edges}, {width}), got {describe(edge_attr)}")
        check_device("edge_attr", edge_attr, graph.query_clouds.device)
        return edge_attr

    def _add_root(self, out: Tensor, x: Tensor) -> Tensor:
        if not self.root_weight:
            return out
        if self.lin_beta is None:
            return apply_chain(x, self.lin_skip, residual=out)[0]
        (root,) = apply_chain(x, self.lin_skip)
        gate = self.lin_beta(torch.cat([out, root, out - root], dim=1)).sigmoid()
        return torch.lerp(out, root, gate)
