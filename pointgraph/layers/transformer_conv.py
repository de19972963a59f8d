"""PyG's `TransformerConv` on the fused kernel."""

import functools
from collections.abc import Callable
from typing import cast

import torch
import torch_geometric.nn as pyg
from torch import Tensor
from torch_geometric.nn.aggr import SumAggregation
from torch_geometric.typing import Adj, OptTensor, PairTensor, SparseTensor  # noqa: F401 (TorchScript reads it)
from torch_geometric.utils import is_sparse, is_torch_sparse_tensor

from pointgraph.inputs.clouds import Clouds
from pointgraph.inputs.tokens import read_tokens
from pointgraph.kernels import read_modes
from pointgraph.layers import fusion
from pointgraph.layers.attention import edge_terms
from pointgraph.layers.context import check_edge_rows
from pointgraph.ops.attention.multihead import HeadOptions, LogitTerms, multi_head_attention
from pointgraph.ops.attention.request import check_cutoff
from pointgraph.patterns import Graph
from pointgraph.patterns.edges import read_edge_index
from pointgraph.patterns.masks import read_mask
from pointgraph.runtime.checks import check_float_tensor, describe

_STEPS = "propagate", "message", "aggregate", "update"
_HOOKS = [f"_{step}_forward_{when}hooks" for step in _STEPS[:3] for when in ("", "pre_")]


def _is_pygs(step: Callable[..., object]) -> bool:
    """Whether PyG wrote this function, or generated it."""
    module = getattr(step, "__globals__", {}).get("__name__", "")
    return module.startswith("torch_geometric.") or module.endswith("_propagate")


@torch.compiler.assume_constant_result
def _has_pygs_steps(kind: type) -> bool:
    return all(_is_pygs(getattr(kind, step)) for step in _STEPS)


def _read_nodes(x: Tensor, linear: pyg.Linear) -> Clouds:
    """One side of the graph. A linear that has not learned its width yet, or that is the user's own, takes any."""
    sized = type(linear) is pyg.Linear and linear.in_channels > 0
    channels, like = (linear.in_channels, linear) if sized else (None, None)
    if (tokens := read_tokens(check_float_tensor("x", x), channels, like=like)).dense_shape is not None:
        raise ValueError(f"`x` must have shape (N, C), got {tuple(x.shape)}")
    return tokens.clouds


# PyG caches generated `propagate` code by class name, so this class must not share its parent's.
class FusedTransformerConv(pyg.TransformerConv):
    """`torch_geometric.nn.TransformerConv`, with its arguments, checkpoints and results, on the fused kernel.

    It is exported as `TransformerConv`, and also takes a prepared `Graph` as `edge_index`. Message passing hooks and
    overridden steps, `Explainer`, TorchScript, sparse input and an `aggr` other than a sum are left to the parent.

    Example:
        >>> from pointgraph import TransformerConv
        >>> TransformerConv(8, 16, heads=2)(torch.randn(3, 8), torch.tensor([[0, 1], [1, 2]])).shape
        torch.Size([3, 32])
    """

    # TorchScript reads the parent's `forward`.
    @functools.wraps(pyg.TransformerConv.forward, assigned=("__module__", "__qualname__"))
    def forward(
        self,
        x: "PairTensor | Tensor",
        edge_index: "Adj | Graph",
        edge_attr: OptTensor = None,
        return_attention_weights: bool | None = None,
    ) -> Tensor | tuple[Tensor, tuple[Tensor, Tensor]]:
        """See `torch_geometric.nn.TransformerConv.forward`."""
        source, target = cast(tuple[Tensor, Tensor], x if isinstance(x, (tuple, list)) and len(x) == 2 else (x, x))
        if isinstance(edge_index, Graph):
            check_cutoff(edge_index)
        matrix = edge_index if isinstance(edge_index, Tensor) and is_torch_sparse_tensor(edge_index) else None
        if matrix is not None and matrix.shape[:2] != (shape := (len(target), len(source))):
            raise ValueError(f"a sparse `edge_index` must be a {shape} adjacency matrix, got {describe(matrix)}")
        if any(is_sparse(each) for each in (source, target, edge_index)) or self._needs_messages(edge_attr):
            edge_index = edge_index.edge_index if isinstance(edge_index, Graph) else edge_index
            return super().forward(x, edge_index, edge_attr, return_attention_weights)
        graph = self._read_graph(edge_index, _read_nodes(source, self.lin_key), _read_nodes(target, self.lin_query))
        query, key = fusion.call(self.lin_query, target), fusion.call(self.lin_key, source)
        value, edges = fusion.call(self.lin_value, source), None
        if self.lin_edge is not None:
            edges = edge_terms(self.lin_edge, self._read_features(edge_attr, graph).to(query.dtype))
        options = HeadOptions(self.heads, self.out_channels**-0.5, self.dropout if self.training else 0.0, edges)
        modes, need_weights = read_modes(query), isinstance(return_attention_weights, bool)  # Even `False`, as in PyG.
        out, weights = multi_head_attention(query, key, value, graph, options, modes, LogitTerms(), need_weights)
        out = self._add_root(out if self.concat else out.reshape(-1, self.heads, self.out_channels).mean(dim=1), target)
        if not isinstance(weights, tuple):
            return out
        return out, weights if isinstance(edge_index, Graph) else (edge_index, weights[1])

    def _needs_messages(self, edge_attr: Tensor | None) -> bool:
        adds_raw_features = edge_attr is not None and self.lin_edge is None
        own_steps = [self.__dict__[step] for step in _STEPS if step in self.__dict__]
        is_pygs = _has_pygs_steps(type(self)) and all(_is_pygs(step) for step in own_steps)
        is_observed = self.explain or any(len(getattr(self, hooks)) for hooks in _HOOKS)
        is_sum = type(self.aggr_module) is SumAggregation and fusion.are_stock([self.aggr_module])
        return adds_raw_features or is_observed or not is_pygs or not is_sum

    def _read_graph(self, edge_index: Tensor | Graph, sources: Clouds, targets: Clouds) -> Graph:
        if self.flow == "target_to_source":
            edges = edge_index.edge_index if isinstance(edge_index, Graph) else edge_index
            edge_index = read_edge_index("edge_index", edges).flip(0)
        elif not isinstance(edge_index, Graph):
            edge_index = read_edge_index("edge_index", edge_index)
        graph = read_mask("edge_index", edge_index, targets, sources, self.heads)
        assert isinstance(graph, Graph)
        return graph

    def _read_features(self, given: Tensor | None, graph: Graph) -> Tensor:
        edge_attr = check_float_tensor("edge_attr", given)
        width, shape = getattr(self.lin_edge, "in_channels", -1), edge_attr.shape
        if len(shape) != 2 or shape[0] != graph.num_edges or (width > 0 and shape[1] != width):
            raise ValueError(f"`edge_attr` must have shape ({graph.num_edges}, {width}), got {describe(edge_attr)}")
        return check_edge_rows(edge_attr, graph)

    def _add_root(self, out: Tensor, x: Tensor) -> Tensor:
        if not self.root_weight:
            return out
        if self.lin_beta is None:
            return fusion.call(self.lin_skip, x, residual=out)
        root = fusion.call(self.lin_skip, x)
        gate = self.lin_beta(torch.cat([out, root, out - root], dim=1)).sigmoid()
        return torch.lerp(out, root, gate)
