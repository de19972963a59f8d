"""Draw `images/neighborhoods.png`."""

from pathlib import Path

import torch
from matplotlib.figure import Figure

import pointgraph as pg
from pointgraph import plot

torch.manual_seed(0)
pos = torch.rand(4000, 2)
pos = pos[pg.fps(pos, num_samples=600)]
point = int((pos - 0.43).norm(dim=1).argmin())
x = pg.FourierEmbedding(32, length_scale=0.25, pos_dim=2)(pos)
neighborhoods = {
    "KNN(16)": pg.KNN(16),
    "Radius(0.16, None)": pg.Radius(0.16, None),
    "Window(100)": pg.Window(100),
    "Global()": pg.Global(),
}
figure = Figure(figsize=(9, 7.4), layout="constrained")
for ax, (title, neighborhood) in zip(figure.subplots(2, 2).flat, neighborhoods.items(), strict=True):
    layer = pg.Attention(32, 1, neighborhood=neighborhood)
    layer.qkv.weight.data = torch.eye(32).repeat(3, 1)  # Nearer points get more weight, as they often learn to.
    _, weights = layer(x, pos=pos, return_attention_weights=True)
    plot.attention(pos, weights, point, zoom=False, ax=ax).set_title(title)
figure.savefig(Path(__file__).parent / "images/neighborhoods.png", dpi=90)
