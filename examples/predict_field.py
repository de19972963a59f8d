"""Predict a field anywhere from scattered samples of it, as a neural operator does.

Each generated field is a sum of random waves on the unit square. The samples attend to their neighbours, and then each
query point attends to its nearest samples.
"""

import torch
from torch import Tensor, nn

from loop import options, train
from pointgraph import KNN, CrossAttentionBlock, EdgeEncoding, RelativeEncoding, TransformerBlock, TransformerEncoder

DIM, SPACING = 32, 0.1


class Scaled(nn.Module):
    def forward(self, offsets: Tensor) -> Tensor:
        return offsets / SPACING


class FieldModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.query = nn.Linear(1, DIM), nn.Parameter(torch.zeros(DIM))
        # A layer norm would hide the size of a token that holds only one number.
        relative = RelativeEncoding(DIM, SPACING, pos_dim=2)
        block = TransformerBlock(DIM, 4, 2.0, norm=None, neighborhood=KNN(8), pos_encoding=relative)
        self.encoder = TransformerEncoder(block, num_layers=2)
        learned = EdgeEncoding(DIM, nn.Sequential(Scaled(), nn.Linear(2, 16), nn.GELU(), nn.Linear(16, 8)), 8)
        self.decoder = CrossAttentionBlock(DIM, 4, norm=None, neighborhood=KNN(8), pos_encoding=learned)
        self.head = nn.Linear(DIM, 1)

    def forward(self, values: Tensor, pos: Tensor, batch: Tensor, query_pos: Tensor) -> Tensor:
        """Ragged samples in, and `(B, Q)` values at the dense `(B, Q, 2)` queries out."""
        samples = self.encoder(self.embed(values[:, None]), batch=batch, pos=pos)
        queries = self.query.expand(*query_pos.shape[:2], DIM)
        return self.head(self.decoder((samples, queries), batch=(batch, None), pos=(pos, query_pos)))[:, :, 0]


def fresh_fields(count: int) -> tuple[tuple[Tensor, Tensor, Tensor, Tensor], Tensor]:
    """The model's inputs, and the true values at the queries."""
    waves, phases = 6 * torch.randn(count, 2, 8), 2 * torch.pi * torch.rand(count, 1, 8)
    batch = torch.repeat_interleave(torch.randint(100, 200, (count,)))
    pos, query_pos = torch.rand(len(batch), 2), torch.rand(count, 100, 2)
    values = (pos[:, None] @ waves[batch] + phases[batch]).sin().sum((1, 2)) / 2
    return (values, pos, batch, query_pos), (query_pos @ waves + phases).sin().sum(2) / 2


def main() -> None:
    steps = options(__doc__, steps=600).parse_args().steps
    torch.manual_seed(0)
    model = FieldModel()

    def fresh_loss(count: int = 8) -> Tensor:
        inputs, truth = fresh_fields(count)
        return (model(*inputs) - truth).square().mean() / truth.var()

    train(model, fresh_loss, steps, rate=1e-2)
    with torch.no_grad():
        print(f"share of the variance explained on 200 freshly generated fields: {1 - fresh_loss(200):.3f}")


if __name__ == "__main__":
    main()
