"""Mistakes get an error that names the cause, and leave the caller's tensors alone."""

import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.nn import GCNConv, GINEConv

import pointgraph as pg
from pointgraph.functional import attention
from tests.cases import block
from tests.reference import DIM, HEADS

tensor, zeros = torch.tensor, torch.zeros


def encoder_layer(**options):
    return pg.TransformerEncoderLayer(DIM, HEADS, 8, 0.0, **options)


def decoder_layer():
    return pg.TransformerDecoderLayer(DIM, HEADS, 8, 0.0)


def unknown_backend():
    with pg.attention_backend("flash"):
        pass


def padded_with_edge_features(x, edges):
    with pg.attention_backend("padded"):
        block(edge_dim=1)(x, edges, edge_attr=zeros(3))


def huge_graph_as_mask():
    with pg.attention_backend("padded"):
        attention(*[zeros(10**6, 1, 1)] * 3, tensor([[0], [0]]))


# Each takes x (6, DIM), pos (6, 3), batch [0, 0, 0, 1, 1, 1] and three valid edges.
MISTAKES = [
    (IndexError, "index 6, out of range for 6", lambda x, p, b, e: block()(x, e + 2)),
    (IndexError, "index -1", lambda x, p, b, e: block()(x, e - 1)),
    (IndexError, "index 4294967296", lambda x, p, b, e: block()(x, tensor([[2**32], [0]]))),
    (ValueError, "between different clouds", lambda x, p, b, e: block()(x, tensor([[0], [5]]), b)),
    (ValueError, "between different clouds", lambda x, p, b, e: block()(x.view(2, 3, DIM), tensor([[0], [5]]))),
    (ValueError, r"\(2, E\).*\(3, 2\).*transpose", lambda x, p, b, e: block()(x, e.t())),
    (TypeError, "`edge_index` must be an int64.*float32", lambda x, p, b, e: block()(x, edge_index=e.float())),
    (ValueError, "edge_index must hold integers", lambda x, p, b, e: block()(x, e.float())),
    (ValueError, "pass it as `batch`", lambda x, p, b, e: block()(x, b)),
    (ValueError, r"`batch` must have shape \(6,\)", lambda x, p, b, e: block()(x, batch=b[:5])),
    (ValueError, "`batch` must not be negative", lambda x, p, b, e: block()(x, batch=b - 1)),
    (ValueError, "`batch` must not be negative", lambda x, p, b, e: block()(x, e, b - 1)),
    (TypeError, "`batch` must be an int64", lambda x, p, b, e: block()(x, batch=b.float())),
    (ValueError, "past the limit", lambda x, p, b, e: block()(x, batch=b * 10**12)),
    (TypeError, "`batch` must be an ordinary", lambda x, p, b, e: block()(x, batch=b.to_sparse())),
    (TypeError, "`mask` must be an ordinary", lambda x, p, b, e: block()(x, zeros(6, 6).bool().to_sparse())),
    (ValueError, "`x` is dense", lambda x, p, b, e: block()(x[None], batch=b)),
    (ValueError, "two masks at once", lambda x, p, b, e: block()(x, zeros(6, 6), edge_index=e)),
    (ValueError, "two masks at once", lambda x, p, b, e: block()(x, e, edge_index=e)),
    (ValueError, "two masks at once", lambda x, p, b, e: block()(x, pg.Graph(e, 6), edge_index=e)),
    (ValueError, "no `conv`", lambda x, p, b, e: block(neighborhood=pg.Global())(x, e)),
    (ValueError, "cannot be combined", lambda x, p, b, e: block(neighborhood=pg.KNN(2))(x, zeros(6, 6), pos=p)),
    (ValueError, "cannot be combined", lambda x, p, b, e: block(neighborhood=pg.KNN(2), edge_dim=1)),
    (ValueError, r"must broadcast to .*\(2, 2, 3, 3\)", lambda x, p, b, e: block()(x, zeros(6, 6), b)),
    (ValueError, r"B \* h", lambda x, p, b, e: encoder_layer()(x.view(3, 2, DIM), zeros(2, 3, 3))),
    (TypeError, "call it on the points", lambda x, p, b, e: block()(x, pg.KNN(2))),
    (ValueError, r"16 channels.*\(6, 3\)", lambda x, p, b, e: block()(p)),
    (TypeError, "floating-point", lambda x, p, b, e: block()(x.long())),
    (TypeError, "float64 but the layer is torch.float32", lambda x, p, b, e: block()(x.double())),
    (TypeError, "tensor, Data or Batch, got list", lambda x, p, b, e: block()([x])),
    (ValueError, "without `x`", lambda x, p, b, e: block()(Data(pos=p))),
    (ValueError, "needs coordinates", lambda x, p, b, e: block(neighborhood=pg.KNN(2))(x)),
    (ValueError, "needs coordinates", lambda x, p, b, e: block(pos_encoding="rope")(x)),
    (ValueError, "prepared pattern", lambda x, p, b, e: encoder_layer(neighborhood=pg.KNN(2))(x, pos=x)),
    (ValueError, r"`pos` must have shape \(6, D\)", lambda x, p, b, e: block(pos_encoding="rope")(x, pos=p[:5])),
    (ValueError, "6 of 6 rows, first in row 0", lambda x, p, b, e: block(neighborhood=pg.Window(2))(x, pos=p / 0)),
    (ValueError, "embedding shaped like the tokens", lambda x, p, b, e: encoder_layer()(x, pos=p)),
    (ValueError, "embedding shaped like the tokens", lambda x, p, b, e: decoder_layer()(x, x, query_pos=p)),
    (ValueError, "prepared for 5 queries", lambda x, p, b, e: block()(x, pg.KNN(2)(p[:5]))),
    (ValueError, "is on meta", lambda x, p, b, e: block()(x, batch=b.to("meta"))),
    (ValueError, "is on meta", lambda x, p, b, e: block()(x, e.to("meta"))),
    (ValueError, "is on meta", lambda x, p, b, e: block()(x, zeros(6, 6, device="meta"))),
    (ValueError, "is on meta", lambda x, p, b, e: block()(x.to("meta"))),
    (ValueError, r"must have shape \(6,\)", lambda x, p, b, e: block()(x, key_padding_mask=zeros(2, 3).bool())),
    (TypeError, "True means padding", lambda x, p, b, e: block()(x, key_padding_mask=b)),
    (ValueError, "`tgt` holds 3 clouds and `memory` 1", lambda x, p, b, e: decoder_layer()(x.view(2, 3, DIM), x)),
    (ValueError, "`batch_size`", lambda x, p, b, e: decoder_layer()(x.view(2, 3, DIM), x, memory_batch=b)),
    (ValueError, "`memory_batch` is missing", lambda x, p, b, e: decoder_layer()(x.view(2, 3, DIM), x, batch_size=3)),
    (ValueError, "act='gleu'", lambda x, p, b, e: block(act="gleu")),
    (ValueError, "norm='lair'", lambda x, p, b, e: block(norm="lair")),
    (ValueError, "unknown attention backend 'flash'", lambda x, p, b, e: unknown_backend()),
    (ValueError, "'padded'.*edge features", lambda x, p, b, e: padded_with_edge_features(x, e)),
    (ValueError, "'builtin' or 'torch_cluster'", lambda x, p, b, e: pg.KNN(2, backend="scipy")),
    (ValueError, "divisible", lambda x, p, b, e: pg.Attention(10, 3)),
    (ValueError, "`drop_path` must be between", lambda x, p, b, e: block(drop_path=1.5)),
    (ValueError, "must be even", lambda x, p, b, e: pg.Attention(6, 2, pos_encoding="rope")),
    (ValueError, "needs a graph", lambda x, p, b, e: block(pos_encoding="relative")(x, pos=p)),
    (ValueError, "`conv` needs a graph", lambda x, p, b, e: block(conv=GCNConv(DIM, DIM))(x)),
    (ValueError, "`conv` must return", lambda x, p, b, e: block(conv=GCNConv(DIM, 1))(x, e)),
    (ValueError, "GINEConv needs", lambda x, p, b, e: block(conv=GINEConv(torch.nn.Identity()))(x, e)),
    (ValueError, "neither `edge_dim`", lambda x, p, b, e: block()(x, e, edge_attr=zeros(3, 1))),
    (ValueError, "a row for each of 3 edges", lambda x, p, b, e: block(edge_dim=1)(x, e, edge_attr=zeros(4, 1))),
    (ValueError, "edge_dim = 2", lambda x, p, b, e: block(edge_dim=2)(x, e, edge_attr=zeros(3, 1))),
    (ValueError, "came with it", lambda x, p, b, e: block(edge_dim=1)(Data(x, e, zeros(3, 1)), e.flip(0))),
    (ValueError, "too large", lambda x, p, b, e: pg.attention_mask(e, num_nodes=10**6)),
    (ValueError, "too large", lambda x, p, b, e: huge_graph_as_mask()),
    (ValueError, "too large", lambda x, p, b, e: block()(zeros(300_000, DIM), return_attention_weights=True)),
    (ValueError, r"\(edges, heads\)", lambda x, p, b, e: attention(*[x.view(6, 2, 8)] * 3, e, bias=zeros(4, 2))),
    (ValueError, "must have shapes", lambda x, p, b, e: attention(x.view(6, 2, 8), *[x.view(6, 4, 4)] * 2, e)),
    (TypeError, "`encoder_layer` must be", lambda x, p, b, e: pg.TransformerEncoder(decoder_layer(), 2)),
    (ValueError, "`num_layers` must be at least 1", lambda x, p, b, e: pg.TransformerEncoder(block(), 0)),
]
# On an accelerator these fail on the device, so that a layer with a prepared pattern never waits.
VALUE_CHECKS = [
    (ValueError, "different clouds", lambda x, p, b, e: block()(x, pg.KNN(6)(p), b)),
    (ValueError, "different clouds", lambda x, p, b, e: block()(x, pg.Window(6)(p), b)),
    (ValueError, "another `batch`", lambda x, p, b, e: block()(x, pg.KNN(2)(p, b), b.flip(0))),
    (ValueError, "came with", lambda x, p, b, e: block(edge_dim=1)(Data(x, e, zeros(3, 1)), pg.Graph(e.flip(0), 6))),
    (ValueError, "NaN or infinite", lambda x, p, b, e: block(pos_encoding="rope")(x, pos=p / 0)),
]


@pytest.mark.parametrize("mistake", MISTAKES + VALUE_CHECKS, ids=lambda mistake: mistake[1])
def test_mistake(mistake, device):
    if mistake in VALUE_CHECKS and device.type != "cpu":
        pytest.skip("a device-side assertion would end the process's use of the device")
    error, message, call = mistake
    inputs = torch.randn(6, DIM), torch.rand(6, 3), torch.arange(6) // 3, tensor([[0, 1, 3], [1, 2, 4]])
    copies = [each.clone() for each in inputs]
    with pytest.raises(error, match=message):
        call(*inputs)
    assert all(map(torch.equal, inputs, copies))
