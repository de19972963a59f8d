"""Block options, groups by id, and neighbourhoods of the user's own."""

from dataclasses import dataclass

import pytest
import torch
from torch.nn import functional as F

import pointgraph as pg
from tests import reference
from tests.reference import DIM, HEADS, all_pairs, close, linear, ragged, randomised, same_with_gradients


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_qk_norm_layer_scale_and_swiglu(hooked, dtype):
    block = randomised(pg.TransformerBlock(DIM, HEADS, act="silu", qk_norm=True, layer_scale=0.5, gated=True)).to(dtype)
    x, _, batch = ragged([9, 0, 30], True, dtype)
    for child in block.children() if hooked else ():
        child.register_forward_hook(lambda *_: None)
    attn, mlp = block.attn, block.mlp
    heads = linear(attn.qkv, reference.layer_norm(block.norm1, x.requires_grad_())).view(-1, 3, HEADS, DIM // HEADS)
    query, key = (
        reference.layer_norm(norm, heads[:, part].flatten(0, 1)).view(len(x), HEADS, -1)
        for part, norm in enumerate([attn.q_norm, attn.k_norm])
    )
    mixed = reference.attention(query, key, heads[:, 2], all_pairs(batch))[0]
    middle = x + block.ls1.gamma * linear(attn.proj, mixed.flatten(1))
    gate, up = linear(mlp.fc1, reference.layer_norm(block.norm2, middle)).chunk(2, 1)
    expected = middle + block.ls2.gamma * linear(mlp.fc2, F.silu(gate) * up)
    same_with_gradients(block(x, batch=batch), expected, [x, *block.parameters()])
    block.reset_parameters()
    assert (block.ls1.gamma == 0.5).all() and (attn.q_norm.weight == 1).all()
    assert block(x[:0]).shape == (0, DIM)


@pytest.mark.parametrize("backend", ["fused", "padded", "scatter"])
@pytest.mark.parametrize("sizes", [[20, 0, 11], []])
def test_groups_by_id(backend, sizes):
    (x, _, batch), block = ragged(sizes, True), randomised(pg.TransformerBlock(DIM, HEADS))
    ids = torch.tensor([-(2**62), -1, 5, 2**62])[torch.randint(4, batch.shape)]
    edge_index = ((ids[:, None] == ids) & (batch[:, None] == batch)).nonzero().t()
    with pg.attention_backend(backend):
        out = block(x.requires_grad_(), pg.Groups(ids, batch), batch)
    same_with_gradients(out, reference.block(block, x, edge_index), [x, *block.parameters()])


def test_groups_of_dense_tokens_and_mistakes():
    x, ids, block = torch.randn(2, 6, DIM), torch.randint(2, (2, 6)), pg.TransformerBlock(DIM, HEADS)
    close(block(x, pg.Groups(ids)), block(x, (ids[:, :, None] != ids[:, None])[:, None]))
    with pytest.raises(ValueError, match="links points of different clouds"):
        block(x, pg.Groups(torch.zeros(12, dtype=torch.long)))
    with pytest.raises(TypeError, match="`ids` must be an int64"):
        pg.Groups(ids.float())
    with pytest.raises(ValueError, match="`batch` must have shape"):
        pg.Groups(ids[0], ids[0, 1:])


@dataclass(frozen=True)
class Slabs(pg.Neighborhood):
    def groups(self, pos, batch):
        return (pos[:, 0] * 3).long()


@dataclass(frozen=True)
class Lower(pg.Neighborhood):
    within_clouds: bool = True

    def edges(self, source_pos, target_pos, source_batch, target_batch):
        linked = source_pos[:, None, 2] <= target_pos[:, 2]
        return (linked & (source_batch[:, None] == target_batch) if self.within_clouds else linked).nonzero().t()


@pytest.mark.parametrize("neighborhood", [Slabs(), Lower()], ids=str)
def test_a_subclass_gets_padding_and_clouds_handled(neighborhood):
    x, pos, padding = torch.randn(2, 9, DIM), torch.rand(2, 9, 3), torch.arange(9) >= torch.tensor([[9], [5]])
    slab, height = (pos[:, :, 0] * 3).long(), pos[:, :, 2]
    shut = slab[:, :, None] != slab[:, None] if neighborhood == Slabs() else height[:, :, None] < height[:, None]
    block = pg.TransformerBlock(DIM, HEADS)
    expected = block(x, shut[:, None], key_padding_mask=padding)
    block.neighborhood = neighborhood
    out = block(x, pos=pos.masked_fill(padding[:, :, None], torch.nan), key_padding_mask=padding)
    close(out[~padding], expected[~padding])
    model = pg.PointUNet(DIM, 2, 0.1, (16, 16), neighborhoods=neighborhood)
    assert isinstance(model.stages[0].blocks[0].attn.pos_encoding, pg.RelativeEncoding) == (neighborhood == Lower())
    close(model(x[0], hierarchy=model.prepare(pos[0])), model(x[0], pos[0]))


def test_a_subclass_between_clouds_is_checked():
    (_, pos, batch), (_, other, other_batch) = ragged([4, 3]), ragged([2, 5])
    edges = Lower()((pos, other), (batch, other_batch)).edge_index
    assert torch.equal(edges, Lower().edges(pos, other, batch, other_batch))
    with pytest.raises(ValueError, match="between different clouds"):
        Lower(within_clouds=False)((pos, other), (batch, other_batch))
