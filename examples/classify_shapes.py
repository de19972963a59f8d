"""Classify generated shapes from clouds of 100 to 1,000 points, without padding any."""

import torch
from torch.nn.functional import cross_entropy
from torch_geometric.data import Batch, Data

import shapes
from loop import options, train
from pointgraph import KNN, Global, PointEncoder


def fresh_batch(count: int) -> Batch:
    clouds = []
    for kind in torch.randint(len(shapes.NAMES), (count,)).tolist():
        pos = shapes.posed(shapes.surface(kind, int(torch.randint(100, 1001, ()))))
        clouds.append(Data(x=pos, pos=pos, y=kind))
    return Batch.from_data_list(clouds)


def main() -> None:
    steps = options(__doc__, steps=400).parse_args().steps
    torch.manual_seed(0)
    model = PointEncoder(3, len(shapes.NAMES), 0.2, (32, 64, 64), depths=1, neighborhoods=[KNN(16), KNN(16), Global()])

    def fresh_loss() -> torch.Tensor:
        batch = fresh_batch(16)
        return cross_entropy(model(batch), batch.y)

    train(model, fresh_loss, steps)
    with torch.no_grad():
        batch = fresh_batch(500)
        print(f"accuracy on 500 freshly generated shapes: {(model(batch).argmax(1) == batch.y).float().mean():.3f}")


if __name__ == "__main__":
    main()
