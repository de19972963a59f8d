"""Edge encodings, smooth cutoffs and periodic graphs."""

import itertools
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch_geometric.data import Data
from torch_geometric.nn import PointNetConv, SAGEConv

import pointgraph as pg
from tests import reference
from tests.reference import DIM, HEADS, close, ragged, random_edges, randomised, same_with_gradients

ENCODINGS = {
    "relative": lambda: pg.RelativeEncoding(DIM, 0.7),
    "distance": lambda: pg.DistanceEncoding(DIM, 0.7, 6),
    "edge": lambda: pg.EdgeEncoding(DIM, nn.Sequential(nn.Linear(3, 5), nn.Tanh()), 5),
}
each_encoding = pytest.mark.parametrize("name", ENCODINGS)
seeds = st.integers(0, 2**31)


def block(name=None, **options):
    return randomised(pg.TransformerBlock(DIM, HEADS, pos_encoding=name and ENCODINGS[name](), **options)).double()


def expected_terms(encoding, offsets):
    if isinstance(encoding, pg.EdgeEncoding):
        features = encoding.network(offsets)
    elif isinstance(encoding, pg.DistanceEncoding):
        squared = (offsets / 0.7).square().sum(1, keepdim=True)
        features = (-0.5 * (((36 * squared + 0.25) / (squared + 1)).sqrt() - torch.arange(6) - 0.5) ** 2).exp()
    else:
        unit = nn.functional.normalize(torch.cat([offsets / 0.7, torch.ones_like(offsets[:, :1])], 1))
        features = torch.cat([unit, unit**2], 1)
    keys, values = ((features @ w.t()).unflatten(1, (HEADS, -1)) for w in (encoding.key_weight, encoding.value_weight))
    return {"edge_keys": keys, "edge_values": values}


@each_encoding
@pytest.mark.parametrize("backend", ["fused", "scatter"])
@pytest.mark.parametrize("shifted", [False, True])
def test_encodings_with_a_bias(name, backend, shifted):
    (x, pos, batch), module = ragged([12, 0, 5], True, torch.float64), block(name)
    source, target = edge_index = random_edges(batch, count=60)
    shift, bias = torch.randn(60, 3).double() * shifted, torch.randn(60, HEADS).double()
    inputs = [each.requires_grad_() for each in (x, pos, bias, shift)[: 3 + shifted]] + list(module.parameters())
    with pg.attention_backend(backend):
        out = module(x, edge_index, batch, pos=pos, bias=bias, edge_shift=shift if shifted else None)
    terms = expected_terms(module.attn.pos_encoding, pos[source] + shift - pos[target])
    same_with_gradients(out, reference.block(module, x, edge_index, bias=bias, **terms), inputs, tolerance=1e-9)
    alone = module.attn.pos_encoding(pos, edge_index, edge_shift=shift)
    close(alone.features @ alone.key_weight.t(), terms["edge_keys"].flatten(1), 1e-9)


@each_encoding
def test_far_coordinates_and_autocast_keep_the_offsets(name, device):
    (x, pos, _), module = ragged([40]), block(name, neighborhood=pg.Radius(0.5, smooth=True)).float()
    expected = module(x, pos=pos)
    close(module(x, pos=pos.double() + 6e6), expected)
    with torch.autocast(device.type, torch.bfloat16):
        close(module(x, pos=pos.double() + 6e6), expected, 0.06)


@pytest.mark.parametrize("backend", ["fused", "padded", "scatter"])
def test_smooth_weights_are_the_envelope_times_the_softmax(backend):
    (x, pos, batch), module = ragged([25, 8], True, torch.float64), block(neighborhood=pg.Radius(0.6, smooth=True))
    inputs = [x.requires_grad_(), pos.requires_grad_(), *module.parameters()]
    source, target = edge_index = reference.nearest(pos, pos, None, batch, batch, 0.6, loop=True).flip(0)
    envelope = (1 - (pos[source] - pos[target]).square().sum(1, keepdim=True) / 0.36) ** 3
    with pg.attention_backend(backend):
        out = module(x, batch=batch, pos=pos)
    same_with_gradients(out, reference.block(module, x, edge_index, bias=envelope.log()), inputs, tolerance=1e-9)


@given(seeds, st.booleans())
def test_distances_ignore_rotation_reflection_and_translation(seed, mirrors):
    torch.manual_seed(seed)
    (x, pos, batch), module = ragged([15, 6], True, torch.float64), block("distance", neighborhood=pg.KNN(5))
    turn = torch.linalg.qr(torch.randn(3, 3).double()).Q
    turn = turn * turn.det() * (-1 if mirrors else 1)
    close(module(x, batch=batch, pos=pos @ turn + 40), module(x, batch=batch, pos=pos), 1e-9)


@given(seeds, st.sampled_from(["block", "encoder layer", "lone source", "graph without loops"]))
def test_outputs_and_forces_are_continuous_at_the_cutoff(seed, kind):
    torch.manual_seed(seed)
    x, pos, _ = ragged([2 if kind in ("lone source", "graph without loops") else 8], dtype=torch.float64)
    direction, own = nn.functional.normalize(torch.randn(3).double(), dim=0), block("distance")
    layer, cross = pg.TransformerEncoderLayer(DIM, HEADS, 8, 0.0).double(), pg.CrossAttention(DIM, HEADS).double()

    def energy_and_forces(gap, smooth):
        moved, near = (
            torch.cat([pos[1:2] + (0.5 + gap) * direction, pos[1:]]).requires_grad_(),
            pg.Radius(0.5, smooth=smooth),
        )
        own.neighborhood = layer.neighborhood = cross.neighborhood = near
        graph = pg.Graph(pg.radius_graph(moved, 0.5), len(x), cutoff=0.5 if smooth else None)
        out = {
            "block": lambda: own(x, pos=moved),
            "encoder layer": lambda: layer(Data(x=x, pos=moved)).x,
            "lone source": lambda: cross((x[:1], x[1:]), pos=(moved[:1], moved[1:])),
            "graph without loops": lambda: own(x, graph, pos=moved),
        }[kind]()
        return torch.cat([out.flatten(), torch.autograd.grad(out.sum() + 0 * moved.sum(), moved)[0].flatten()])

    def jump(smooth):
        return (energy_and_forces(1e-7, smooth) - energy_and_forces(-1e-7, smooth)).abs().max()

    assert jump(smooth=True) < 1e-3 < jump(smooth=False)


def test_a_smooth_radius_has_no_cap_and_survives_pickling(device):
    graph = pickle.loads(pickle.dumps(pg.Radius(9.0, smooth=True)(torch.rand(50, 3)))).to(device)
    assert (graph.num_edges, graph.cutoff) == (2500, 9.0)


def periodic_graph(pos, box, cutoff):
    vesin = pytest.importorskip("vesin")
    lists = vesin.NeighborList(cutoff=cutoff, full_list=True).compute(
        pos.numpy(force=True), box.numpy(force=True), True, "ijS"
    )
    target, source, images = (torch.as_tensor(each.astype("int64")) for each in lists)
    return pg.Graph(torch.stack([source, target]), len(pos), cutoff=cutoff), images.double() @ box


@each_encoding
def test_a_periodic_cell_equals_the_middle_of_its_copies(name):
    box, x = torch.tensor([[1.0, 0, 0], [0.2, 1.1, 0], [0, 0.1, 1.3]]).double(), torch.randn(4, DIM).double()
    pos, stack = torch.rand(4, 3).double() @ box, pg.TransformerEncoder(block(name), 1)
    images = torch.tensor(sorted(itertools.product(range(-2, 3), repeat=3), key=any)).double() @ box
    copies = (images[:, None] + pos).flatten(0, 1)
    source, target = edges = pg.radius_graph(copies, 1.2, max_num_neighbors=None)
    expected = stack(x.repeat(125, 1), pg.Graph(edges[:, target < 4], 500, cutoff=1.2), pos=copies)[:4]
    assert (source[target < 4] >= 4).any()
    for wrapped in pos, pos + images[[5, 0, 77, 120]]:
        graph, shift = periodic_graph(wrapped, box, 1.2)
        close(stack(x, graph, pos=wrapped, edge_shift=shift), expected, 1e-9)


@each_encoding
def test_periodic_forces_and_their_gradients_equal_finite_differences(name):
    box, x, pos = torch.eye(3).double(), torch.randn(4, DIM).double(), torch.rand(4, 3).double().requires_grad_()
    stack = pg.TransformerEncoder(block(name), 2)

    def energy(pos):
        graph, shift = periodic_graph(pos, box, 0.8)
        return stack(x, graph, pos=pos, edge_shift=shift).square().sum()

    assert torch.autograd.gradcheck(energy, pos) and torch.autograd.gradgradcheck(energy, pos)


def test_what_cannot_honour_an_argument_refuses_it():
    x, pos, batch = ragged([9], dtype=torch.float64)
    edges, shift, smooth = random_edges(batch), torch.zeros(18, 3), pg.Radius(0.5, smooth=True)(pos)
    wrong_width = pg.EdgeEncoding(DIM, nn.Linear(3, 2), 5).double()
    for call, message in [
        (lambda: pg.Attention(DIM, 2, pos_encoding="rope").double()(x, edges, pos=pos, edge_shift=shift), "rotary"),
        (lambda: block(conv=PointNetConv())(x, edges, pos=pos, edge_shift=shift), "cannot honour"),
        (lambda: block("relative", neighborhood=pg.KNN(2))(x, pos=pos, edge_shift=shift), "a graph that you pass"),
        (lambda: block()(x, bias=shift[:, 0]), "a graph that you pass"),
        (lambda: block()(x, edges, bias=shift), "`bias` must have shape"),
        (lambda: block("distance")(x, edges, pos=pos, edge_shift=shift[1:]), "`edge_shift` must have shape"),
        (lambda: block()(x, edges, edge_shift=shift[1:]), "`edge_shift` must have shape"),
        (lambda: block()(x, edges, pos=pos, edge_shift=shift[:, :2]), "`edge_shift` must have shape"),
        (lambda: block(conv=SAGEConv(DIM, DIM))(x, smooth, pos=pos), "`conv` would jump"),
        (lambda: block(conv=SAGEConv(DIM, DIM), neighborhood=pg.Radius(1, smooth=True))(x, pos=pos), "would jump"),
        (lambda: block("distance")(x, pos=pos), "needs a graph"),
        (lambda: block()(x, smooth), "smooth cutoff needs coordinates"),
        (lambda: pg.TransformerConv(DIM, 4).double()(x, smooth), "smooth cutoff"),
        (lambda: pg.TransformerConv(DIM, 4, flow="target_to_source").double()(x, smooth), "smooth cutoff"),
        (lambda: pg.functional.attention(*[x[:, None]] * 3, smooth), "smooth cutoff"),
        (lambda: pg.Radius(0.5, 8, smooth=True), "takes no `max_num_neighbors`"),
        (lambda: wrong_width(pos, edges), "`network` must return"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
