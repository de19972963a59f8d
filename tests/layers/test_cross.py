import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch_geometric.data import Batch, Data
from torch_geometric.nn import HeteroConv

import pointgraph as pg
from tests import reference
from tests.reference import DIM, HEADS, all_pairs, close, ragged, random_edges, randomised, same_with_gradients

SOURCE_DIM = 5


def sides(source_sizes=(30, 2, 0, 9), target_sizes=(7, 4, 3, 0), shuffle=True):
    """`x`, `pos` and `batch`, each as a pair."""
    both = ragged(source_sizes, shuffle, torch.float64, SOURCE_DIM), ragged(target_sizes, shuffle, torch.float64)
    return tuple(zip(*both, strict=True))


def build(kind=pg.CrossAttentionBlock, **options):
    return randomised(kind(DIM, HEADS, source_dim=SOURCE_DIM, **options)).double()


def expected_block(block, x, edge_index, **terms):
    attn, source, target = block.attn, *x
    query = reference.linear(attn.q, reference.layer_norm(block.norm1, target)).unflatten(1, (HEADS, -1))
    keys = reference.linear(attn.kv, reference.layer_norm(block.norm_source, source)).unflatten(1, (2, HEADS, -1))
    out = reference.attention(query, *keys.unbind(1), edge_index, **terms)[0]
    target = target + reference.linear(attn.proj, out.flatten(1))
    hidden = F.gelu(reference.linear(block.mlp.lins[0], reference.layer_norm(block.norm2, target)))
    return target + reference.linear(block.mlp.lins[1], hidden)


@pytest.mark.parametrize("backend", ["fused", "padded", "scatter"])
@pytest.mark.parametrize("neighborhood", [None, pg.Global(), pg.KNN(4), pg.Radius(0.5, 6)], ids=str)
@pytest.mark.parametrize("sizes", [((30, 2, 0, 9), (7, 4, 3, 0)), ((5,), (3, 2)), ((), ())], ids=str)
def test_against_the_oracle(backend, neighborhood, sizes):
    (x, pos, batch), block = sides(*sizes), build(neighborhood=neighborhood)
    inputs = [*(side.requires_grad_() for side in x), *block.parameters()]
    edge_index = all_pairs(*batch)
    if isinstance(neighborhood, (pg.KNN, pg.Radius)):
        k, r = (4, 9) if isinstance(neighborhood, pg.KNN) else (6, 0.5)
        edge_index = reference.nearest(*pos, k, *batch, r=r).flip(0)
    with pg.attention_backend(backend):
        outs = [block(x, batch=batch, pos=pos), block(x, (neighborhood or pg.Global())(pos, batch))]
    for out in outs:
        same_with_gradients(out, expected_block(block, x, edge_index), inputs, tolerance=1e-9)


def test_a_graph_with_features_and_a_bias():
    (x, _, batch), block = sides(), build(edge_dim=3)
    edge_index = random_edges(*batch)
    edge_attr, bias = (torch.randn(edge_index.shape[1], n, dtype=torch.float64, requires_grad=True) for n in (3, HEADS))
    out, (edges, weights) = block(x, edge_index, batch, edge_attr=edge_attr, bias=bias, return_attention_weights=True)
    term = reference.linear(block.attn.lin_edge, edge_attr).unflatten(1, (HEADS, -1))
    expected = expected_block(block, x, edge_index, bias=bias, edge_keys=term, edge_values=term)
    same_with_gradients(out, expected, [edge_attr, bias, *block.parameters()], tolerance=1e-9)
    assert torch.equal(edges, edge_index) and weights.shape == bias.shape


def test_dense_input_equals_torchs():
    layer, theirs = build(pg.CrossAttention), nn.MultiheadAttention(DIM, HEADS, 0, False, kdim=5, vdim=5).double()
    theirs.q_proj_weight.data, (theirs.k_proj_weight.data, theirs.v_proj_weight.data) = (
        layer.q.weight,
        layer.kv.weight.chunk(2),
    )
    theirs.out_proj = layer.proj
    source, target = torch.randn(3, 9, SOURCE_DIM).double(), torch.randn(3, 4, DIM).double()
    mask, padding = torch.rand(4, 9) < 0.3, torch.arange(9) >= torch.tensor([[9], [5], [3]])
    mask[:, 0] = False
    out, weights = layer((source, target), mask, key_padding_mask=padding, return_attention_weights=True)
    given = [each.transpose(0, 1) for each in (target, source, source)]
    expected = theirs(*given, padding, attn_mask=mask, average_attn_weights=False)
    close(out, expected[0].transpose(0, 1), 1e-9), close(weights, expected[1], 1e-9)


@pytest.mark.parametrize("encoding", ["rope", "relative", "distance", "edge"])
def test_encodings_equal_self_attention_on_the_joined_clouds(encoding):
    spec = pg.EdgeEncoding(DIM, nn.Sequential(nn.Linear(3, 4), nn.Tanh()), 4) if encoding == "edge" else encoding
    cross = randomised(pg.CrossAttention(DIM, HEADS, neighborhood=pg.KNN(4), pos_encoding=spec)).double()
    joint = pg.Attention(DIM, HEADS, pos_encoding=cross.pos_encoding).double()
    joint.qkv.weight.data, joint.proj = torch.cat([cross.q.weight, cross.kv.weight]), cross.proj
    x, pos, batch = zip(*(ragged(sizes, True, torch.float64) for sizes in ([20, 9], [5, 6])), strict=True)
    inputs = [each.requires_grad_() for each in (*x, *pos)]
    edge_index = reference.nearest(*pos, 4, *batch).flip(0) + torch.tensor([[0], [29]])
    expected = joint(torch.cat(x), edge_index, pos=torch.cat(pos))[29:]
    same_with_gradients(cross(x, batch=batch, pos=pos), expected, inputs, tolerance=1e-9)
    close(cross(x, batch=batch, pos=[side + 6e6 for side in pos]), expected, 1e-6)
    cross.pos_encoding.register_forward_hook(lambda *_: None)
    close(cross(x, batch=batch, pos=pos), expected, 1e-9)


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("norm", ["layer_norm", "graph_norm"])
def test_every_mix_of_forms_with_nan_in_the_padding(hooked, norm):
    x, pos, batch = sides((9, 4, 0), (5, 2, 3), shuffle=False)
    block = build(neighborhood=pg.KNN(3), pos_encoding="relative", norm=norm, layer_scale=0.5)
    expected = block(x, batch=batch, pos=pos)
    if hooked:
        block.attn.register_forward_hook(lambda *_: None)

    def forms(x, pos, batch):
        sizes = batch.bincount(minlength=3).tolist()
        dense = [nn.utils.rnn.pad_sequence(each.split(sizes), True, torch.nan) for each in (x, pos)]
        data = Batch.from_data_list([Data(x=a, pos=b) for a, b in zip(x.split(sizes), pos.split(sizes), strict=True)])
        return [(x, pos, batch, None), (*dense, None, dense[0][:, :, 0].isnan()), (data, None, None, None)]

    for source in forms(x[0], pos[0], batch[0]):
        for target in forms(x[1], pos[1], batch[1]):
            given = list(zip(source, target, strict=True))
            out = block(given[0], pos=given[1], batch=given[2], key_padding_mask=given[3])
            assert type(out) is type(target[0])
            close(out.x if isinstance(out, Data) else out if target[3] is None else out[~target[3]], expected, 1e-9)


def test_targets_never_see_each_other():
    (x, pos, batch), block = sides(), build(neighborhood=pg.KNN(4), pos_encoding="rope")
    few = [(source, target[:3]) for source, target in (x, batch, pos)]
    close(block(few[0], batch=few[1], pos=few[2]), block(x, batch=batch, pos=pos)[:3], 1e-9)


def test_in_hetero_conv():
    (x, pos, _), across, within = (
        sides((9,), (5,)),
        build(pos_encoding="relative"),
        pg.CrossAttention(DIM, HEADS).double(),
    )
    kinds = ("a", "to", "b"), ("b", "to", "b")
    edges = pg.knn(*pos, 3).flip(0), pg.knn_graph(pos[1], 2)
    conv = HeteroConv(dict(zip(kinds, (across, within), strict=True)))
    out = conv(
        dict(zip("ab", x, strict=True)),
        dict(zip(kinds, edges, strict=True)),
        pos_dict=dict(zip("ab", pos, strict=True)),
    )
    close(out["b"], across(x, edges[0], pos=pos) + within((x[1], x[1]), edges[1]), 1e-9)


def test_mistakes():
    (x, pos, batch), block = sides(), build()
    for call, error, message in [
        (lambda: block(x, batch=(None, batch[1])), ValueError, "sources hold 1 clouds and the targets 3"),
        (lambda: block(x, random_edges(*batch), (None, batch[1])), ValueError, "sources hold 1 clouds"),
        (lambda: block((x[0], x[1].view(2, 7, DIM)), batch=(batch[0], None)), ValueError, "must agree"),
        (lambda: block(x[::-1]), ValueError, r"`x\[0\]` must have 5 channels"),
        (lambda: block((*x, x[0])), ValueError, "pair"),
        (lambda: block(x, random_edges(*batch, count=99).flip(0), batch), IndexError, "out of range"),
        (lambda: block(x, pg.KNN(2)(pos[::-1])), ValueError, "prepared for"),
        (lambda: build(neighborhood=pg.KNN(2))(x, pos=(pos[0], None)), ValueError, "needs coordinates"),
        (lambda: pg.KNN(2)((pos[0], pos[1][:, :2])), ValueError, "same number of columns"),
        (lambda: pg.KNN(2)((pos[0], pos[1] / 0)), ValueError, "NaN or infinite"),
        (lambda: pg.Window(2)(pos), ValueError, "use KNN, Radius or Global"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.slow
@pytest.mark.parametrize("form", ["edges", "prepared", "ragged"])
def test_it_compiles(form):
    torch.compiler.reset()
    block = build(pos_encoding="rope")
    compiled = torch.compile(block, fullgraph=form != "ragged", dynamic=True, backend="aot_eager")
    for sizes in ((30, 9), (7, 4, 2)), ((41, 8, 5), (6, 17)):
        x, pos, batch = sides(*sizes)
        mask = {"edges": random_edges(*batch), "prepared": pg.KNN(3)(pos, batch), "ragged": None}[form]
        outs = [module(x, mask, batch, pos=pos) for module in (compiled, block)]
        grads = (torch.autograd.grad(out.sin().sum(), list(block.parameters())) for out in outs)
        for ours, theirs in [outs, *zip(*grads, strict=True)]:
            close(ours, theirs, 1e-9)
