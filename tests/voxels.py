"""Random voxels, and their convolution on a dense grid in float64."""

import torch


def occupied(sizes, side=6):
    """Distinct cells around the origin for each cloud, and their cloud ids, shuffled together."""
    numbers = torch.cat([torch.zeros(0, dtype=torch.long), *[torch.randperm(side**3)[:size] for size in sizes]])
    cells = torch.stack([numbers // side**2, numbers // side % side, numbers % side], dim=1) - side // 2
    batch = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes, dtype=torch.long))
    order = torch.randperm(len(batch))
    return cells[order], batch[order]


def dense_convolution(x, cells, batch, weight, bias):
    batch = cells.new_zeros(len(cells)) if batch is None else batch
    places = torch.cat([batch.unique(return_inverse=True)[1][:, None], cells.long() - cells.amin(0)], dim=1)
    grid = x.new_zeros(*(places.amax(0) + 1).tolist(), x.shape[1], dtype=torch.float64)
    grid = grid.index_put(places.unbind(1), x.double()).movedim(-1, 1)
    bias = None if bias is None else bias.double()
    out = torch.nn.functional.conv3d(grid, weight.double().movedim(-1, 1), bias, padding=weight.shape[1] // 2)
    return out.movedim(1, -1)[places.unbind(1)]
