"""The host's share of a call. Under about 100,000 points, launches and waits decide its time."""

import pytest
import torch

import pointgraph as pg
from tests import cases
from tests.accelerator import as_accelerator
from tests.reference import close, ragged, random_edges

pytestmark = [pytest.mark.triton, pytest.mark.usefixtures("triton_kernels")]


def step(module, x, *arguments, **keywords):
    """What a training step under autocast costs, once a first one has prepared whatever is kept."""
    for _ in range(2):
        module.zero_grad()
        x.grad = None
        with as_accelerator() as recorder:
            with torch.autocast(x.device.type, torch.float16):
                out = module(x.requires_grad_(), *arguments, **keywords)
            out.backward(out.detach())
    assert all(parameter.grad.isfinite().all() for parameter in module.parameters())
    return recorder


def test_a_blocks_step_on_a_prepared_graph():
    x, _, batch = ragged([50, 40], dim=128)
    with as_accelerator():
        graph = pg.Graph(random_edges(batch), 90, batch)
    cost = step(pg.TransformerBlock(128, 8, qkv_bias=True), x, graph, batch)
    assert len(cost.launches) <= 30 and cost.waits == []


def test_an_added_launch_or_wait_is_counted(monkeypatch):
    from pointgraph.kernels.cuda import probe, projection

    x, _, batch = ragged([9])
    arguments, forward = (pg.TransformerBlock(16, 2), x, pg.Graph(random_edges(batch), 9)), projection.forward
    before = step(*arguments)

    def costlier(operands, results):
        probe.run.__wrapped__(str(x.device))
        operands.x.sum().item()
        forward(operands, results)

    monkeypatch.setattr(projection, "forward", costlier)
    after = step(*arguments)
    assert len(after.launches) >= len(before.launches) + 6 and len(after.waits) == len(before.waits) + 3
    assert after.launches.count("_fill") == 3


@pytest.mark.parametrize("form", ["edges", "clouds", "shuffled clouds", "prepared clouds", "prepared windows"])
def test_the_input_is_read_in_at_most_one_wait(form):
    x, pos, batch = ragged([9, 5], shuffle=form != "clouds")
    patterns = {"edges": random_edges(batch), "prepared clouds": pg.Global(), "prepared windows": pg.Window(4)}
    with as_accelerator():
        mask = patterns[form](pos, batch) if form.startswith("prepared") else patterns.get(form)
    cost = step(pg.TransformerBlock(16, 2, pos_encoding="rope"), x, mask, batch, pos=pos)
    assert len(cost.waits) == (0 if form.startswith("prepared") else 1)


@pytest.mark.parametrize("neighborhood", [pg.KNN(4), pg.Radius(0.5, 8), pg.Window(4)], ids=str)
def test_a_neighborhood_adds_one_wait(neighborhood):
    x, pos, batch = ragged([9, 5])
    block = pg.TransformerBlock(16, 2, neighborhood=neighborhood, pos_encoding="rope")
    assert [len(step(block, x, batch=ids, pos=pos).waits) for ids in (None, batch)] == [1, 2]


@pytest.mark.parametrize("is_batched", [False, True])
def test_knn_graph(is_batched):
    _, pos, batch = ragged([18, 5])
    with as_accelerator() as cost:
        pg.knn_graph(pos, 16, batch if is_batched else None, loop=True)
    assert len(cost.launches) <= 40 and len(cost.waits) == 1 + is_batched


def test_a_unets_step():
    (x, pos, batch), model = ragged([14, 9], dim=4), pg.PointUNet(4, 3, 0.1)
    with pytest.MonkeyPatch.context() as patch:  # So that these few edges take the launches that many would.
        patch.setattr("pointgraph.kernels.cuda.graph_attention.PIECE", 16)
        cost = step(model, x, pos, batch)
    assert len(cost.launches) <= 900 and len(cost.waits) <= 16
    with as_accelerator():
        out = model(x, pos, batch)
    with pg.disable_kernels():
        close(out, model(x, pos, batch), 1e-4)


@pytest.mark.parametrize("kind", ["unet", "ptv3"])
def test_a_step_on_a_hierarchy_never_waits(kind):
    x, pos, batch = ragged([14, 9], dim=4)
    sizes = {"channels": (16, 32), "depths": 1}
    if kind == "unet":
        model = pg.PointUNet(4, 3, 0.1, **sizes)
    else:
        model = pg.PointTransformerV3(4, 3, 0.1, **sizes, decoder_channels=(16,), shuffle_orders=False)
    with as_accelerator():
        hierarchy = model.prepare(pos, batch)
    assert step(model, x, hierarchy=hierarchy).waits == []


@pytest.mark.parametrize(
    ("edges", "ids", "error", "message"),
    [
        ([[0], [4]], [0, 0, 1, 1], IndexError, "out of range"),
        ([[-1], [0]], [0, 0, 1, 1], IndexError, "out of range"),
        ([[0], [3]], [0, 0, 1, 1], ValueError, "between different clouds"),
        ([[0], [1]], [0, 0, -1, 1], ValueError, "must not be negative"),
    ],
)
def test_the_one_wait_still_finds_bad_input(edges, ids, error, message):
    with as_accelerator(), pytest.raises(error, match=message):
        pg.TransformerBlock(16, 2)(torch.randn(4, 16), torch.tensor(edges), torch.tensor(ids))


@pytest.mark.parametrize("name", ["block-relative", "block-rope", "block-masked"])
def test_a_compiled_block_runs_the_same_kernels(name):
    torch.compiler.reset()
    case, graphs = cases.make(name), []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    with torch.autocast(case.x.device.type, torch.float16):
        out, expected = case(torch.compile(case.module, fullgraph=True, dynamic=True, backend=backend)), case()
    grads = (torch.autograd.grad(each.sin().sum(), [case.x, *case.module.parameters()]) for each in (out, expected))
    for ours, theirs in [(out, expected), *zip(*grads, strict=True)]:
        close(ours, theirs, 2e-3)
    assert "pointgraph.mlp" in graphs[0] and "_attention" in graphs[0]
