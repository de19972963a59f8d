"""Oracles: slow float64 loops that share no code with the package."""

import math

import torch
from torch.nn import functional as F

DIM, HEADS = 16, 2


def close(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual.double(), expected.double(), atol=tolerance, rtol=tolerance)


def ragged(sizes, shuffle=False, dtype=torch.float32, dim=DIM):
    """Features, coordinates and cloud ids."""
    batch = torch.repeat_interleave(torch.tensor(sizes, dtype=torch.long))
    batch = batch[torch.randperm(len(batch))] if shuffle else batch
    return torch.randn(len(batch), dim, dtype=dtype), torch.rand(len(batch), 3, dtype=dtype), batch


def all_pairs(source_batch, target_batch=None):
    target_batch = source_batch if target_batch is None else target_batch
    return (target_batch[:, None] == source_batch).nonzero().t().flip(0)


def random_edges(source_batch, target_batch=None, count=None):
    """Unsorted edges within clouds, with repeats and isolated points."""
    pairs = all_pairs(source_batch, target_batch)
    if not pairs.shape[1]:
        return pairs
    return pairs[:, torch.randint(pairs.shape[1], (2 * len(source_batch) if count is None else count,))]


def nearest(x, y, k=None, batch_x=None, batch_y=None, r=math.inf, loop=None):
    """Brute-force (query, neighbour) pairs. `loop` is None unless x and y are the same points."""
    pairs = []
    for query in range(len(y)):
        squared = (x.double() - y[query].double()).square().sum(1)
        if batch_x is not None:
            squared[batch_x != batch_y[query]] = math.inf
        if loop is not None:
            squared[query] = -1 if loop else math.inf
        order = squared.argsort(stable=True)
        pairs += [(query, row) for row in order[squared[order] < r * r][:k].tolist()]
    return torch.tensor(pairs, dtype=torch.long).view(-1, 2).t()


def attention(query, key, value, edge_index, bias=None, scale=None, edge_keys=0, edge_values=0):
    """One query at a time. Returns the output and each edge's weights."""
    query, key, value = query.double(), key.double(), value.double()
    scale = query.shape[2] ** -0.5 if scale is None else scale
    keys, values = key[edge_index[0]] + edge_keys, value[edge_index[0]] + edge_values
    logits = (query[edge_index[1]] * keys).sum(2) * scale + (0 if bias is None else bias.double())
    weights, out = logits * 0 if bias is None else torch.zeros_like(logits), [values[:0]]
    for row in range(len(query)):
        own = (edge_index[1] == row).nonzero()[:, 0]
        dead = (logits[own] == -math.inf).all(0)
        share = logits[own].masked_fill(dead, 0).softmax(0) * ~dead
        weights = weights.index_put((own,), share)
        out.append((share[:, :, None] * values[own]).sum(0, keepdim=True))
    return torch.cat(out), weights


def linear(module, x):
    return F.linear(x.double(), module.weight.double(), None if module.bias is None else module.bias.double())


def layer_norm(module, x):
    return F.layer_norm(x.double(), x.shape[1:], module.weight.double(), module.bias.double(), module.eps)


def self_attention(module, x, edge_index, turn=lambda heads: heads, **terms):
    query, key, value = linear(module.qkv, x).unflatten(1, (3, module.num_heads, -1)).unbind(1)
    return linear(module.proj, attention(turn(query), turn(key), value, edge_index, **terms)[0].flatten(1))


def block(module, x, edge_index, **terms):
    x = x.double() + self_attention(module.attn, layer_norm(module.norm1, x), edge_index, **terms)
    return x + linear(module.mlp.lins[1], F.gelu(linear(module.mlp.lins[0], layer_norm(module.norm2, x))))


def gradients(out, inputs):
    """The gradients of a fixed, uneven sum of `out`."""
    upstream = torch.arange(out.numel(), dtype=torch.float64).square().sin().view(out.shape).to(out.dtype)
    return torch.autograd.grad(out, inputs, upstream, retain_graph=True, materialize_grads=True)


def same_with_gradients(actual, expected, inputs, expected_inputs=None, tolerance=2e-5):
    close(actual, expected, tolerance)
    for ours, theirs in zip(gradients(actual, inputs), gradients(expected, expected_inputs or inputs), strict=True):
        close(ours, theirs, tolerance)


def randomised(module):
    """Move every parameter off its initial value, so that unit norms and zero biases hide nothing."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    return module


def saved_bytes(function):
    """Memory that autograd keeps for the backward of `function()`."""
    storages = {}

    def record(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        function()
    return sum(storages.values())
