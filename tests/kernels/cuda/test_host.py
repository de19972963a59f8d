"""The host's share of a call. Under about 100,000 points, launches and waits decide its time."""

import pytest
import torch

import pointgraph as pg
from pointgraph import kernels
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
    arguments, forward = (pg.TransformerBlock(16, 2), x, pg.Graph(random_edges(batch), 9)), projection._launch_forward
    before = step(*arguments)

    def costlier(inputs, *rest):
        probe.run.__wrapped__(str(x.device))
        inputs.x.sum().item()
        forward(inputs, *rest)

    monkeypatch.setattr(projection, "_launch_forward", costlier)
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


@pytest.fixture
def counted_only(monkeypatch):
    """Launches are counted but not run, so that a full-size model is quick. Pooling's indices stay in range."""

    def skip(kernel, programs, like, *arguments, **options):
        for tensor in arguments:
            if torch.is_tensor(tensor) and kernel.__name__ == "_reduce" and tensor.dtype == torch.int32:
                tensor.zero_()

    return lambda: monkeypatch.setattr("pointgraph.kernels.cuda.launch.launch", skip)


def test_a_training_step_of_ptv3(counted_only):
    (x, pos, batch), model = ragged([14, 9], dim=6), pg.PointTransformerV3(6, 20, 0.1, shuffle_orders=False)
    with as_accelerator():
        hierarchy = model.prepare(pos, batch)
    counted_only()
    for _ in range(2):
        model.zero_grad()
        with as_accelerator() as cost:
            with torch.autocast(x.device.type, torch.float16):
                out = model(x, hierarchy=hierarchy)
            out.backward(out.detach())
    assert len(cost.launches) <= 1120 and cost.waits == [], len(cost.launches)


def prepared_calls():
    x, pos, batch = ragged([14, 9])
    for neighborhood, encoding in (pg.KNN(4), "relative"), (pg.Window(4), "rope"), (pg.Radius(1, smooth=True), None):
        block = cases.block(pos_encoding=encoding, qk_norm=True, drop_path=0.1, dropout=0.1)
        yield block, x, {"mask": neighborhood(pos, batch), "pos": pos}
    sizes = {"channels": (18, 18), "depths": 1, "decoder_channels": (18,), "shuffle_orders": False}
    for model in pg.PointUNet(16, 3, 0.2, (16, 16), 1), pg.PointTransformerV3(16, 3, 0.2, variant="utonia", **sizes):
        yield model, x, {"hierarchy": model.prepare(pos, batch)}


def test_a_prepared_call_has_nothing_that_a_cuda_graph_cannot_capture():
    """That is a host sync, or a tensor made from Python's numbers."""
    with as_accelerator():
        calls = list(prepared_calls())
    for module, x, keywords in calls:
        cost = step(module, x, **keywords)
        assert cost.waits == [] and cost.from_host == 0


@pytest.mark.parametrize("how", ["CUDA graph", "reduce-overhead"])
def test_a_prepared_call_is_replayed(how, device):
    if device.type != "cuda":
        pytest.skip("needs a GPU")
    for module, x, keywords in prepared_calls():
        module, x, other = module.eval(), x.clone(), torch.randn_like(x)
        with torch.no_grad():
            expected = module(other, **keywords)
            if how == "reduce-overhead":
                compiled = torch.compile(module, mode=how)
                outs = [compiled(each, **keywords).clone() for each in (x, x, other)]
            else:
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    outs = [module(x, **keywords)]
                x.copy_(other)
                graph.replay()
        close(outs[-1], expected, 1e-3)


@torch.no_grad()
@pytest.mark.parametrize("autocast", [False, True])
def test_inference_on_a_kept_plan_gives_the_first_calls_result(autocast):
    block, (x, _, batch) = cases.block(), ragged([9, 5])
    graph = pg.Graph(random_edges(batch), 14)
    with torch.autocast(x.device.type, torch.float16, enabled=autocast):
        first, second = block(x, graph), block(x.t().contiguous().t(), graph)
    assert first.equal(second) and first.dtype == second.dtype


def test_a_gpu_has_every_kernel_that_operations_need():
    assert kernels.read_modes(torch.empty(0)).kernels is kernels.cuda
