"""Learn the energy of atoms in a periodic box, and take the forces from its gradient.

The generated truth is a Morse potential between two kinds of atom. The periodic graphs come from `vesin`.
"""

import torch
import vesin
from torch import Tensor, nn
from torch_geometric.data import Batch, Data
from torch_geometric.utils import scatter

from loop import options, train
from pointgraph import DistanceEncoding, Graph, TransformerBlock, TransformerEncoder

DIM, CUTOFF, SIDE = 32, 1.6, 2.2


class Potential(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(2, DIM)
        block = TransformerBlock(DIM, 4, 2.0, act="silu", pos_encoding=DistanceEncoding(DIM, 1.0, features=16))
        self.encoder = TransformerEncoder(block, num_layers=2)
        self.head = nn.Linear(DIM, 1)

    def forward(self, data: Batch) -> Tensor:
        """Each box's energy."""
        graph = Graph(data.edge_index, data.num_nodes, data.batch, cutoff=CUTOFF)
        x = self.encoder(self.embed(data.kind), graph, pos=data.pos, edge_shift=data.edge_shift)
        return scatter(self.head(x)[:, 0], data.batch)


def morse(data: Batch) -> Tensor:
    source, target = data.edge_index
    length = (data.pos[source] + data.edge_shift - data.pos[target]).norm(dim=1)
    decay = (2 * (1 + 0.1 * (data.kind[source] + data.kind[target]) - length)).exp()
    pairs = (decay**2 - 2 * decay) * (1 - (length / CUTOFF) ** 2) ** 2
    return scatter(pairs / 2, data.batch[target])


def fresh_box() -> Data:
    """Eight atoms, shaken off a cubic lattice."""
    box = SIDE * torch.eye(3)
    pos = torch.cartesian_prod(*[torch.arange(2) * SIDE / 2] * 3) + 0.1 * torch.randn(8, 3)
    found = vesin.NeighborList(cutoff=CUTOFF, full_list=True).compute(pos.numpy(), box.numpy(), True, "ijS")
    target, source, images = (torch.from_numpy(each.astype("int64")) for each in found)
    edge_index = torch.stack([source, target])
    return Data(pos=pos, kind=torch.randint(2, (8,)), edge_index=edge_index, edge_shift=images.float() @ box)


def unexplained(model: Potential, count: int) -> tuple[Tensor, Tensor]:
    """The share of the energies' and of the forces' variance that the model misses, on fresh boxes."""
    data = Batch.from_data_list([fresh_box() for _ in range(count)])
    data.pos.requires_grad_()
    energy, true_energy = model(data), morse(data)
    forces = -torch.autograd.grad(energy.sum(), data.pos, create_graph=True)[0]
    true_forces, true_energy = -torch.autograd.grad(true_energy.sum(), data.pos)[0], true_energy.detach()
    energy_error, force_error = (energy - true_energy).square().mean(), (forces - true_forces).square().mean()
    return energy_error / true_energy.var(), force_error / true_forces.var()


def main() -> None:
    steps = options(__doc__, steps=500).parse_args().steps
    torch.manual_seed(0)
    model = Potential()

    def fresh_loss() -> Tensor:
        energies, forces = unexplained(model, 12)
        return 0.1 * energies + forces

    train(model, fresh_loss, steps, rate=1e-2)
    energies, forces = unexplained(model, 200)
    print(f"share of the variance explained on 200 fresh boxes: energies {1 - energies:.3f}, forces {1 - forces:.3f}")


if __name__ == "__main__":
    main()
