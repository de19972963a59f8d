"""One cloud through a three-stage model, in float64 and on dense matrices. It reads the authors' keys."""

import itertools

import torch
from torch.nn import functional as F

ORDERS, PATCH = ("z", "z-trans", "hilbert", "hilbert-trans"), 16


def curve_code(cell, depth, order):
    point = [cell[1], cell[0], cell[2]] if order.endswith("trans") else list(cell)
    is_hilbert, code, parity = order.startswith("hilbert"), 0, 0
    for bit, axis in itertools.product(reversed(range(depth)), range(3)):
        value, lower = point[axis] >> bit & 1, 2**bit - 1
        if is_hilbert and value:
            point[0] ^= lower
        elif is_hilbert:
            differing = (point[0] ^ point[axis]) & lower
            point[0] ^= differing
            point[axis] ^= differing
        parity ^= value
        code = 2 * code + (parity if is_hilbert else value)
    return code


def patch_mask(cells, depth, order, size=PATCH):
    """Who attends to whom."""
    codes = torch.tensor([curve_code(cell, depth, order) for cell in cells.tolist()])
    ranks = codes.argsort().argsort()
    ends = ((ranks // size + 1) * size).clamp(max=len(cells))[:, None]
    return (ranks < ends) & (ranks >= ends - size)


class Reference:
    def __init__(self, weights, variant):
        self.weights = {key.removeprefix("backbone."): weight for key, weight in weights.items()}
        self.variant = variant

    def has(self, prefix):
        return any(key.startswith(prefix) for key in self.weights)

    def linear(self, name, x):
        return F.linear(x, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def norm(self, name, x):
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        if not self.has(f"{name}.running"):
            return F.layer_norm(x, x.shape[1:], weight, bias)
        mean, variance = self.weights[f"{name}.running_mean"], self.weights[f"{name}.running_var"]
        return (x - mean) / (variance + 1e-3).sqrt() * weight + bias

    def conv(self, name, x, cells):
        weight = self.weights[f"{name}.weight"]
        taps = cells - cells[:, None] + weight.shape[1] // 2
        target, source = ((taps >= 0) & (taps < weight.shape[1])).all(2).nonzero().t()
        terms = torch.einsum("oei,ei->eo", weight[:, *taps[target, source].t()], x[source])
        return x.new_zeros(len(x), len(weight)).index_add(0, target, terms) + self.weights.get(f"{name}.bias", 0)

    def turn(self, heads, cells, pos):
        if self.variant not in ("utonia", "litept"):
            return heads
        places, base = (pos, 10.0) if self.variant == "utonia" else (cells.double(), 100.0)
        angles = places[:, :, None] * base ** -(torch.arange(3).double() / 3)
        turned = torch.complex(*heads.unflatten(2, (3, 2, 3)).unbind(3)) * (1j * angles).exp()
        return torch.stack([turned.real, turned.imag], dim=3).flatten(2)

    def stage(self, name, x, source, cells, pos, depth):
        for index in itertools.takewhile(lambda index: self.has(f"{name}.block{index}."), itertools.count()):
            block = f"{name}.block{index}"
            if self.has(f"{block}.norm0"):
                x = self.norm(f"{block}.norm0.0", x)
            else:
                cpe = f"{block}.conv" if self.variant == "litept" else f"{block}.cpe"
                x = x + self.norm(f"{cpe}.2", self.linear(f"{cpe}.1", self.conv(f"{cpe}.0", source, cells)))
            if self.has(f"{block}.attn"):
                size = 18 if self.variant in ("utonia", "litept") else 16
                packed = self.linear(f"{block}.attn.qkv", self.norm(f"{block}.norm1.0", x))
                query, key, value = packed.unflatten(1, (3, -1, size)).permute(1, 2, 0, 3)
                logits = self.turn(query, cells, pos) @ self.turn(key, cells, pos).mT / size**0.5
                shares = logits.masked_fill(~patch_mask(cells, depth, ORDERS[index % 4]), -torch.inf).softmax(2)
                x = x + self.linear(f"{block}.attn.proj", (shares @ value).transpose(0, 1).flatten(1))
                hidden = F.gelu(self.linear(f"{block}.mlp.0.fc1", self.norm(f"{block}.norm2.0", x)))
                branch = self.linear(f"{block}.mlp.0.fc2", hidden)
                x = x + branch
            source = branch if self.variant == "ptv3-1.5.1" else x
        return x

    def level(self, index, x, cells, pos, depth):
        """A level's result on the way up, from its input on the way down."""
        is_ptv3 = self.variant.startswith("ptv3")
        depth = depth if is_ptv3 else (int(cells.max()) + 1).bit_length()
        x = self.stage(f"enc.enc{index}", x, x, cells, pos, depth)
        down, up = f"enc.enc{index + 1}.down", f"dec.dec{index}.up"
        if not self.has(down):
            return x
        parents, inverse = (cells // 2).unique(dim=0, return_inverse=True)
        members = torch.arange(len(parents))[:, None] == inverse
        pooled = torch.where(members[:, :, None], self.linear(f"{down}.proj", x), -torch.inf).amax(1)
        means = members.double() @ pos / members.sum(1, keepdim=True)
        coarse = self.level(index + 1, F.gelu(self.norm(f"{down}.norm.0", pooled)), parents, means, depth - 1)
        if not self.has(up):
            return torch.cat([x, coarse[inverse]], dim=1)
        skip = F.gelu(self.norm(f"{up}.proj_skip.1", self.linear(f"{up}.proj_skip.0", x)))
        x = skip + F.gelu(self.norm(f"{up}.proj.1", self.linear(f"{up}.proj.0", coarse)))[inverse]
        return self.stage(f"dec.dec{index}", x, skip if is_ptv3 else x, cells, pos, depth)

    def __call__(self, x, pos, cells):
        stem = "embedding.stem"
        x = self.conv(f"{stem}.conv", x, cells) if self.has(f"{stem}.conv") else self.linear(f"{stem}.linear", x)
        depth = (int(cells.max()) + (self.variant != "ptv3-1.5.1")).bit_length()
        x = self.level(0, F.gelu(self.norm(f"{stem}.norm", x)), cells, pos, depth)
        return self.linear("seg_head", x) if self.has("seg_head") else x
