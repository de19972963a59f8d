"""Message passing along a kNN graph beside attention over the whole cloud, as in GPS.

Each generated scene holds shapes side by side, and each point is labelled with the kind of its shape. The graph comes
from `torch_cluster`; `--backend builtin` runs without it.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch_geometric.data import Batch, Data
from torch_geometric.nn import MLP, PointNetConv

import shapes
from loop import options, train
from pointgraph import Global, RotaryEncoding, TransformerBlock, TransformerEncoder, knn_graph

DIM = 32


class Hybrid(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        conv = PointNetConv(MLP([DIM + 3, DIM, DIM], norm=None), add_self_loops=False)
        block = TransformerBlock(DIM, 2, 2.0, conv=conv, neighborhood=Global(), pos_encoding=RotaryEncoding(4.0, 4.0))
        self.encoder = TransformerEncoder(block, num_layers=3, norm="layer_norm")
        self.head = nn.Linear(DIM, len(shapes.NAMES))

    def forward(self, data: Batch) -> Tensor:
        return self.head(self.encoder(data).x)  # `data.edge_index` feeds the convolutions.


def fresh_batch(count: int, backend: str) -> Batch:
    scenes = []
    for _ in range(count):
        kinds = torch.randint(len(shapes.NAMES), (int(torch.randint(1, 4, ())),))
        parts = [
            shapes.surface(kind, 128) + torch.tensor([3.0 * slot, 0, 0]) for slot, kind in enumerate(kinds.tolist())
        ]
        scenes.append(Data(x=torch.zeros(128 * len(kinds), DIM), pos=torch.cat(parts), y=kinds.repeat_interleave(128)))
    batch = Batch.from_data_list(scenes)
    batch.edge_index = knn_graph(batch.pos, 8, batch.batch, loop=True, backend=backend)
    return batch


def main() -> None:
    parser = options(__doc__, steps=300)
    parser.add_argument("--backend", choices=["torch_cluster", "builtin"], default="torch_cluster")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    model = Hybrid()

    def fresh_loss() -> Tensor:
        batch = fresh_batch(8, arguments.backend)
        return cross_entropy(model(batch), batch.y)

    train(model, fresh_loss, arguments.steps, rate=6e-3)
    with torch.no_grad():
        batch = fresh_batch(100, arguments.backend)
        print(
            f"point accuracy on 100 freshly generated scenes: {(model(batch).argmax(1) == batch.y).float().mean():.3f}"
        )


if __name__ == "__main__":
    main()
