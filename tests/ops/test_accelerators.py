"""The code that only accelerators reach, run here with stand-ins where there is no GPU."""

import itertools

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import pointgraph as pg
from pointgraph.functional import attention
from pointgraph.inputs.clouds import Clouds
from pointgraph.kernels.cpu.runtime.jit import Kernel
from pointgraph.ops.attention import fused_groups, padded, varlen
from pointgraph.ops.attention.dispatch import attend
from pointgraph.ops.attention.request import Request, Result
from pointgraph.patterns.edges import group_edges
from pointgraph.patterns.groups import groups_between
from pointgraph.runtime.checks import require
from tests import cases, reference
from tests.accelerator import as_accelerator
from tests.reference import all_pairs, close, ragged, random_edges, same_with_gradients


@pytest.fixture
def launches(monkeypatch):
    """The Numba kernels that run."""
    calls, bind = [], Kernel._bind
    monkeypatch.setattr(Kernel, "_bind", lambda kernel, *given: calls.append(kernel) or bind(kernel, *given))
    return calls


@pytest.mark.parametrize("name", cases.ALL)
@pytest.mark.parametrize("switch", [pg.disable_kernels, as_accelerator])
def test_everything_works_on_a_device_without_kernels(name, switch, launches, device):
    with switch():
        case = cases.make(name)
        inputs = [case.x, *case.module.parameters()]
        results = [out := case(), *reference.gradients(out, inputs)]
    assert not launches
    for plain, fast in zip(results, [out := case(), *reference.gradients(out, inputs)], strict=True):
        close(plain, fast, 1e-4)
    assert launches or device.type != "cpu"


@pytest.mark.parametrize("side", [0, 1])
def test_sorting_edges_with_tensor_operations(side):
    edges = random_edges(torch.zeros(30)).int()
    with pg.disable_kernels():
        ptr, neighbor, edge_id = group_edges(edges, side, 33)
    assert edge_id.tolist() == sorted(range(60), key=edges[side].tolist().__getitem__)
    assert ptr.diff().tolist() == edges[side].bincount(minlength=33).tolist()
    for ours, theirs in zip((ptr, neighbor, edge_id), group_edges(edges, side, 33), strict=True):
        assert ours.dtype == torch.int32 and ours.equal(theirs)


@pytest.fixture
def flash_calls(device, monkeypatch):
    """The calls that reach `varlen_attn`. Without a GPU, a loop with torch's signature and limits stands in."""
    real, calls = varlen.varlen_attn, []

    def stand_in(query, key, value, query_ptr, key_ptr, longest_query, longest_key, *, scale):
        assert query_ptr.dtype == key_ptr.dtype == torch.int32
        assert (query_ptr.diff().max(), key_ptr.diff().max()) == (longest_query, longest_key)
        meta = [tensor.to("meta") for tensor in (query, key, value, query_ptr, key_ptr)]
        assert real(*meta, longest_query, longest_key, scale=scale).shape == query.shape
        bounds = zip(itertools.pairwise(query_ptr), itertools.pairwise(key_ptr), strict=True)
        parts = [[t.transpose(0, 1).float() for t in (query[a:b], key[c:d], value[c:d])] for (a, b), (c, d) in bounds]
        return torch.cat([scaled_dot_product_attention(*part, scale=scale) for part in parts], 1).transpose(0, 1).half()

    if device.type == "cpu":
        monkeypatch.setattr(varlen, "has_flash_attention", lambda device: True)
    chosen = stand_in if device.type == "cpu" else real
    monkeypatch.setattr(varlen, "varlen_attn", lambda *a, **k: calls.append(1) or chosen(*a, **k))
    return calls


@pytest.mark.parametrize(
    ("sizes", "shuffle", "dtype", "served"),
    [
        ([9, 1, 20], False, torch.float16, True),
        ([9, 1, 20], True, torch.float16, False),
        ([9, 0, 20], False, torch.float16, False),
        ([9, 1, 20], False, torch.float32, False),
    ],
)
def test_ragged_clouds_use_varlen_where_it_can_serve(flash_calls, sizes, shuffle, dtype, served):
    _, pos, batch = ragged(sizes, shuffle)
    tensors = [torch.randn(len(batch), 2, 8, dtype=dtype, requires_grad=True) for _ in range(3)]
    with as_accelerator():
        out = attention(*tensors, pg.Global()(pos, batch), scale=0.3)
    same_with_gradients(out, reference.attention(*tensors, all_pairs(batch), scale=0.3)[0], tensors, tolerance=4e-3)
    assert len(flash_calls) == served


@pytest.mark.parametrize(("latents", "takes_ours_first"), [(8, True), (600, False)])
@pytest.mark.parametrize("is_dense", [False, True])
def test_a_few_queries_go_to_the_kernel_that_splits_their_keys(latents, takes_ours_first, is_dense, monkeypatch):
    asked = []
    for backend in fused_groups, varlen, padded:
        answer = Result(torch.zeros(2 * latents, 2, 8))
        monkeypatch.setattr(backend, "run", lambda *_, backend=backend, answer=answer: asked.append(backend) or answer)
    clouds = [Clouds.uniform(2, size, torch.get_default_device()) for size in (latents, 2000)]
    clouds = clouds if is_dense else [Clouds(each.batch, each.num_rows, each.device) for each in clouds]
    with as_accelerator():
        attend(Request(torch.zeros(2 * latents, 2, 8), *torch.zeros(2, 4000, 2, 8), groups_between(*clouds), 1.0))
    assert asked == [fused_groups if takes_ours_first else padded if is_dense else varlen]


def test_varlen_takes_the_one_wait_that_reads_the_ids(flash_calls, monkeypatch):
    monkeypatch.setattr(varlen, "varlen_attn", lambda query, *given, scale: flash_calls.append(given[-2:]) or query)
    layer, (x, _, batch) = pg.Attention(16, 2).half(), ragged([9, 1, 20], dtype=torch.float16)
    with as_accelerator() as cost:
        layer(x, batch=batch)
    assert flash_calls == [(20, 20)] and len(cost.waits) == 1 and "aten.sort" not in cost.launches


def test_dropping_everything_does_not_rely_on_torchs_kernel(monkeypatch):
    def divides(query, key, value, mask, p=0.0, **options):
        return scaled_dot_product_attention(query, key, value, mask, p, **options) / (1 - p)

    monkeypatch.setattr(padded, "scaled_dot_product_attention", divides)
    with pg.attention_backend("padded"):
        assert not attention(*torch.randn(3, 9, 2, 8), None, dropout_p=1).any()


@pytest.mark.parametrize(("size", "value_size", "padded_size"), [(18, 18, 24), (3, 10, 16), (16, 16, 16)])
@pytest.mark.parametrize("sizes", [[30], [9, 0, 21]])
def test_heads_are_padded_for_torchs_fused_kernels(size, value_size, padded_size, sizes, monkeypatch):
    """On a GPU they take multiples of 8, and the math kernel, which takes the rest, needs N x N memory."""
    seen, (_, pos, batch) = set(), ragged(sizes)

    def listed(*arguments, **options):
        seen.update(tensor.shape[3] for tensor in arguments[:3])
        return scaled_dot_product_attention(*arguments, **options)

    monkeypatch.setattr(padded, "scaled_dot_product_attention", listed)
    tensors = [torch.randn(30, 2, each, dtype=torch.float16, requires_grad=True) for each in (size, size, value_size)]
    with as_accelerator(), pg.attention_backend("padded"):
        out = attention(*tensors, pg.Global()(pos, batch) if len(sizes) > 1 else None)
    same_with_gradients(out, reference.attention(*tensors, all_pairs(batch))[0], tensors, tolerance=4e-3)
    assert seen == {padded_size}


@pytest.mark.parametrize(("size", "value_size"), [(18, 18), (3, 10), (8, 8)])
def test_no_head_needs_the_math_kernel(size, value_size):
    tensors = [torch.randn(each, 2, 30).permute(2, 1, 0).requires_grad_() for each in (size, size, value_size)]
    with pg.attention_backend("padded"), sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        out = attention(*tensors, None)
    same_with_gradients(out, reference.attention(*tensors, all_pairs(torch.zeros(30)))[0], tensors)


def test_batches_are_split_at_the_row_limit(monkeypatch, device):
    case, rows = cases.make("attention-masked"), []
    expected = case()
    monkeypatch.setattr(padded, "_BATCH_LIMITS", {device.type: 2})
    monkeypatch.setattr(
        padded,
        "scaled_dot_product_attention",
        lambda *a, **k: rows.append(len(a[0])) or scaled_dot_product_attention(*a, **k),
    )
    with pg.attention_backend("padded"):
        close(case(), expected)
    assert rows == [2, 1]


PREPARED = ["block-prepared", "encoder-prepared", "decoder-prepared", "block-dense", "block-masked"]


@pytest.mark.parametrize("name", PREPARED)
@pytest.mark.parametrize("encoding", [None, "rope"])
def test_a_prepared_pattern_never_waits_for_the_device(name, encoding):
    case = cases.make(name)
    if name.startswith("block"):
        case = case._replace(module=cases.block(pos_encoding=encoding, drop_path=0.1))
        case.keywords["pos"] = case.x.detach()[..., :3]
    with as_accelerator() as recorder:
        case().sum().backward()
    assert recorder.waits == [] and case.x.grad.any()


@pytest.mark.parametrize("read", [bool, lambda x: x.tolist(), torch.nonzero, lambda x: x[x > 0]])
def test_an_added_wait_is_counted(read, monkeypatch):
    case, require = cases.make("block-prepared"), pg.patterns.base.require
    monkeypatch.setattr(
        pg.patterns.base, "require", lambda holds, message: (read(holds[None]), require(holds, message))
    )
    with as_accelerator() as recorder:
        case()
    assert len(recorder.waits) == 1


def test_the_librarys_own_reads_are_counted():
    with as_accelerator() as recorder:
        cases.make("block-edges")()
    assert recorder.waits


def test_checks_work_on_a_device_without_assertions(monkeypatch):
    """MPS has no `_assert_async` in torch 2.11."""

    class OnMps(torch.Tensor):
        is_mps, is_cpu = True, False

        def cpu(self):
            return self.as_subclass(torch.Tensor).cpu()

    monkeypatch.delattr(torch, "_assert_async")
    require(torch.tensor(True).as_subclass(OnMps), "fine")
    with pytest.raises(ValueError, match="wrong"):
        require(torch.tensor(False).as_subclass(OnMps), "wrong")
