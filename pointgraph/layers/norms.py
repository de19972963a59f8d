"""Norms and stochastic depth that respect clouds and padding."""

import inspect

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from pointgraph.inputs.clouds import Clouds
from pointgraph.inputs.sharing import shared
from pointgraph.inputs.tokens import Tokens
from pointgraph.layers.resolvers import Part, behind_wrappers


def apply_norm(norm: Part, x: Tensor, tokens: Tokens | None = None) -> Tensor:
    """`norm(x)`. A norm that pools over the rows of `tokens` is told their clouds, and never sees padding."""
    is_per_node = type(norm) is pyg.LayerNorm and getattr(norm, "mode", None) == "node"
    if is_per_node or type(norm) in (nn.LayerNorm, nn.RMSNorm, nn.Identity):
        return norm(x)
    return _call(norm, x) if tokens is None else _pooled_norm(norm, x, tokens)


@torch.compiler.disable
def _pooled_norm(norm: Part, x: Tensor, tokens: Tokens) -> Tensor:
    per_cloud = isinstance(norm, nn.Module) and "batch" in inspect.signature(behind_wrappers(norm).forward).parameters
    rows = tokens.real_rows()
    real = x if rows is None else x.index_select(0, rows)
    if per_cloud and not len(real):  # PyG's norms cannot count the clouds of nothing.
        return x * 0
    batch = tokens.clouds.batch if rows is None else tokens.clouds.batch[rows]
    out = _call(norm, real, **{"batch": batch} if per_cloud else {})
    return out if rows is None else out.new_zeros(x.shape).index_copy(0, rows, out)


def _call(norm: Part, x: Tensor, **keywords: Tensor) -> Tensor:
    """One row has no statistics, so a batch norm takes its running ones, unless it shares other ranks' rows."""
    modules = norm.modules() if isinstance(norm, nn.Module) and x.shape[0] == 1 else ()
    batch_norms = [each for each in modules if isinstance(each, _BatchNorm)]
    if not batch_norms or (isinstance(batch_norms[0], nn.SyncBatchNorm) and torch.distributed.is_initialized()):
        return norm(x, **keywords)
    were_training = [each for each in batch_norms if each.training]
    try:
        for each in were_training:
            each.eval()
        # Without running statistics, torch insists on two rows.
        return norm(x.repeat(2, 1), **{name: ids.repeat(2) for name, ids in keywords.items()})[:1]
    finally:
        for each in were_training:
            each.train()


def drop_clouds(p: float, tokens: Tokens) -> list[Tensor]:
    """Stochastic depth: for each of two residual branches, `(N, 1)` factors that drop it for whole clouds."""
    ones, places = shared(_cloud_places, tokens.clouds)
    return [*torch.native_dropout(ones, p, True)[0].index_select(1, places).unbind()]


def _cloud_places(clouds: Clouds) -> tuple[Tensor, Tensor]:
    """Ones to drop from, and where among them each row finds its cloud's."""
    if (count := clouds.count_if_known(may_wait=False)) is not None:
        places = clouds.batch
    else:  # Counting the clouds would be a host sync, so each takes the draw at its first sorted place.
        count, places = clouds.num_rows, torch.searchsorted(clouds.batch.sort().values, clouds.batch.contiguous())
    return torch.ones(2, count, 1, dtype=torch.float32, device=clouds.device), places
