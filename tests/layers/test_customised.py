"""Whatever a user subclasses, wraps, replaces or hooks is called, with the arguments that they gave."""

import copy
import io

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.nn import functional as F
from torch_geometric.data import Batch, Data

import pointgraph as pg
from tests import cases, reference
from tests.reference import DIM, HEADS, close, ragged, random_edges, same_with_gradients


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.calls = inner, []

    def forward(self, *arguments, **keywords):
        self.calls.append((arguments, keywords))
        return self.inner(*arguments, **keywords)


def callable_parts(module):
    """The paths of the modules that a forward is meant to call."""
    skipped = nn.ModuleList, pyg.aggr.Aggregation
    return [path for path, part in module.named_modules() if path and not isinstance(part, skipped)]


@pytest.mark.parametrize("name", [name for name in cases.ALL if not name.startswith("attention")])
def test_any_part_can_be_wrapped_or_hooked(name):
    case = cases.make(name)
    real = ~case.keywords.get("key_padding_mask", case.keywords.get("src_key_padding_mask", torch.tensor(False)))
    expected = case()[real]
    for path in callable_parts(case.module):
        wrapped, hooked, calls = copy.deepcopy(case.module), copy.deepcopy(case.module), []
        wrapped.set_submodule(path, wrapper := Wrapper(wrapped.get_submodule(path)))
        hooked.get_submodule(path).register_forward_hook(lambda *_, calls=calls: calls.append(1))
        close(case(hooked)[real], expected)
        close(case(wrapped)[real], expected)
        assert calls and wrapper.calls, path


def test_a_subclass_in_a_stack_gets_its_arguments():
    class Stretched(pg.TransformerBlock):
        def forward(self, x, mask=None, batch=None, *, pos=None, **options):
            return super().forward(x, mask, batch, pos=pos * torch.tensor([10, 1, 1]), **options)

    stack = pg.TransformerEncoder(Stretched(DIM, HEADS, neighborhood=pg.KNN(4), pos_encoding="relative"), 2)
    x, pos, batch = ragged([20, 9])
    edge_index = reference.nearest(*[pos * torch.tensor([10, 1, 1])] * 2, 4, batch, batch, loop=True).flip(0)
    expected = x
    for layer in stack.layers:
        expected = layer(expected, pg.Graph(edge_index, 29), batch, pos=pos)
    close(stack(x, batch=batch, pos=pos), expected)


@pytest.mark.parametrize(("name", "path"), [("encoder-masked", "1"), ("decoder-edges", "1"), ("block-masked", "attn")])
def test_a_wrapper_gets_the_callers_own_tensors(name, path):
    case = cases.make(name)
    case.module.set_submodule(path, wrapper := Wrapper(case.module.get_submodule(path)))
    case()
    ((arguments, keywords),) = wrapper.calls
    assert {*map(id, [*arguments[1:], *keywords.values()])} == {*map(id, case.keywords.values())}


def test_layers_after_one_that_moves_the_points_search_again():
    stack, (x, pos, _) = pg.TransformerEncoder(cases.block(neighborhood=pg.KNN(3)), 3), ragged([20])
    stack.layers[1].register_forward_hook(lambda _, __, out: Data(x=out.x[:12], pos=out.pos[:12].flip(0)))
    close(stack(Data(x=x, pos=pos)).x, nn.Sequential(*stack.layers)(Data(x=x, pos=pos)).x)


@pytest.mark.parametrize("options", [{}, {"edge_dim": 3}, {"conv": pyg.GCNConv(DIM, DIM), "neighborhood": pg.Global()}])
def test_a_called_attention_gets_what_data_carries(options):
    edges = {"edge_index": random_edges(torch.zeros(6)), "edge_attr": torch.randn(12, 3)}
    clouds = [
        Data(x=torch.randn(6, DIM), **edges),
        Data(x=torch.empty(0, DIM), edge_index=edges["edge_index"][:, :0], edge_attr=torch.empty(0, 3)),
    ]
    block, data = cases.block(**options).to(torch.empty(0).device), Batch.from_data_list(clouds)
    expected, expected_weights = block(data, return_attention_weights=True)
    block.attn = Wrapper(block.attn)
    out, weights = block(data, return_attention_weights=True)
    torch.testing.assert_close((out.x, weights), (expected.x, expected_weights))


def test_a_replaced_mlp_stacks():
    block, x = cases.block(), torch.randn(5, DIM)
    block.mlp = nn.Sequential(nn.Linear(DIM, 8), nn.GLU(), nn.Linear(4, DIM))
    stack = pg.TransformerEncoder(block, 1)
    (layer,) = stack.layers
    middle = x + layer.attn(layer.norm1(x))
    close(stack(x), middle + layer.mlp(layer.norm2(middle)))


@pytest.mark.parametrize("name", ["block-dense", "block-edges", "block-ragged", "block-window"])
def test_a_replaced_attention_dropout_acts_on_the_weights(name):
    case = cases.make(name)
    other = copy.deepcopy(case.module)
    ours, theirs = (getattr(module, "layer", module).attn for module in (case.module, other))
    ours.attn_drop.register_forward_hook(lambda _, __, weights: weights * 2)
    with torch.no_grad():
        theirs.proj.weight *= 2
    same_with_gradients(case(), case(other), [case.x])


class Halved(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        out = function(*arguments, **(keywords or {}))
        return out / 2 if function is F.linear else out


@pytest.mark.parametrize("way", ["mode", "class", "function", "global hook"])
@pytest.mark.parametrize("name", ["block-edges", "block-edge_dim", "conv-edges"])
def test_changes_to_every_linear_take_effect(name, way, monkeypatch):
    case, linears = cases.make(name), (nn.Linear, pyg.Linear)
    halved, linear = copy.deepcopy(case.module), F.linear
    with torch.no_grad():
        for parameter in (p for part in halved.modules() if isinstance(part, linears) for p in part.parameters()):
            parameter /= 2
    expected, context = case(halved), torch.enable_grad()
    if way == "mode":
        context = Halved()
    elif way == "function":
        monkeypatch.setattr(F, "linear", lambda *arguments: linear(*arguments) / 2)
    elif way == "class":
        for kind in linears:
            monkeypatch.setattr(kind, "forward", lambda self, x: linear(x, self.weight, self.bias) / 2)
    else:
        context = nn.modules.module.register_module_forward_hook(
            lambda part, _, out: out / 2 if isinstance(part, linears) else out
        )
    with context:
        close(case(), expected)


def test_a_compiled_child_is_called():
    block, graphs = cases.block(), []
    block.mlp.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    block(torch.randn(5, DIM))
    assert graphs


def test_a_wrapped_norm_still_gets_the_clouds():
    block, (x, _, batch) = cases.block(norm="graph_norm"), ragged([4, 9])
    expected, block.norm1 = block(x, batch=batch), Wrapper(block.norm1)
    close(block(x, batch=batch), expected)


@pytest.mark.parametrize("how", ["wrapped from the start", "swapped in"])
def test_a_conv_gets_what_its_own_forward_takes(how):
    conv, (x, _, batch) = pyg.GATConv(DIM, DIM, edge_dim=3), ragged([9])
    block = cases.block(conv=Wrapper(conv) if how.startswith("wrapped") else pyg.GCNConv(DIM, DIM))
    if how == "swapped in":
        block.conv = conv
    data = Data(x=x, edge_index=random_edges(batch), edge_attr=torch.randn(18, 3))
    message = conv(block.norm0(x), data.edge_index, data.edge_attr)
    close(block(data).x, reference.block(block, x + message, data.edge_index))


def test_a_conv_given_too_late_is_refused():
    with pytest.raises(ValueError, match="pass `conv=`"):
        cases.block().conv = pyg.GCNConv(DIM, DIM)


def test_a_stack_initialises_the_users_modules_afresh():
    class Conv(pyg.MessagePassing):
        def __init__(self):
            super().__init__()
            self.lin, self.attention = nn.Linear(DIM, DIM), nn.MultiheadAttention(DIM, HEADS)

        def forward(self, x, edge_index):
            return self.propagate(edge_index, x=self.lin(x))

    first, second = pg.TransformerEncoder(cases.block(conv=Conv()), 2).layers
    assert all(a.dim() == 1 or not a.equal(b) for a, b in zip(first.parameters(), second.parameters(), strict=True))


@pytest.mark.parametrize(
    ("norm", "options", "expected"),
    [
        ("pair_norm", None, {"scale": 1}),
        (pyg.PairNorm, {"scale": 2}, {"scale": 2}),
        ("mean_subtraction_norm", None, {}),
        (nn.GroupNorm, {"num_groups": 2}, {"num_groups": 2, "num_channels": DIM}),
    ],
)
def test_norms_that_do_not_take_the_channels_first(norm, options, expected):
    block = cases.block(norm=norm, norm_kwargs=options)
    assert vars(block.norm1).items() >= expected.items() and block(torch.randn(5, DIM)).isfinite().all()


def test_settings_load_from_a_checkpoint_of_weights_only():
    settings = [pg.KNN(16), pg.Radius(0.5), pg.Window(8), pg.Global()]
    torch.save([settings, pg.RotaryEncoding(0.3), pg.RelativeEncoding(8, 0.2)], file := io.BytesIO())
    loaded, *encodings = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert loaded == settings and [encoding.length_scale for encoding in encodings] == [0.3, 0.2]


@pytest.mark.parametrize("make", [lambda: pg.VoxelPool(0.5), lambda: pg.PatchEmbedding(DIM, DIM, 3, 4).eval()])
def test_pooled_points_flow_into_layers(make):
    pool, block, (x, pos, batch) = make(), cases.block(pos_encoding="rope"), ragged([20, 30])
    pooled, out = pool(x, pos, batch), nn.Sequential(pool, block)(Data(x=x, pos=pos, batch=batch))
    assert type(out) is type(pooled) and out.pos.equal(pooled.pos)
    close(out.x, block(pooled.x, batch=pooled.batch, pos=pooled.pos))
    close(pg.VoxelPool(2.0)(out).x, pg.VoxelPool(2.0)(out.x, out.pos, out.batch).x)
