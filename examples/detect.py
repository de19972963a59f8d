"""A 3DETR-style detector on generated scenes: a radius-masked encoder, and dense queries over ragged memory."""

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch_geometric.data import Batch, Data
from torch_geometric.nn import MLP

import pointgraph as pg
import shapes
from loop import options, train

DIM, QUERIES, NOTHING = 64, 16, len(shapes.NAMES)


class Detector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patches = pg.PatchEmbedding(0, DIM, num_patches=64, patch_size=16, r=0.7)
        block = pg.TransformerBlock(DIM, 4, 2.0, neighborhood=pg.Radius(1.5), pos_encoding="relative")
        self.encoder = pg.TransformerEncoder(block, 2, norm="layer_norm")
        self.embed = pg.FourierEmbedding(DIM, length_scale=1.5)
        layer = pg.TransformerDecoderLayer(DIM, 4, 2 * DIM, 0.0, batch_first=True)
        self.decoder = pg.TransformerDecoder(layer, 2, norm="layer_norm", return_intermediate=True)
        self.head = MLP([DIM, DIM, NOTHING + 1 + 6], norm=None)

    def forward(self, scenes: Batch) -> tuple[Tensor, Tensor]:
        """Each decoder layer's `(B, QUERIES)` class logits and boxes (centre, half-size)."""
        x, pos, batch, _ = self.patches(scenes)
        memory = self.encoder(x, batch=batch, pos=pos)
        seeds = pg.fps(pos, batch, num_samples=QUERIES, random_start=False).view(-1, QUERIES)
        out = self.decoder(
            memory[seeds], memory, memory_batch=batch, pos=self.embed(pos), query_pos=self.embed(pos[seeds])
        )
        logits, offsets, sizes = self.head(out).split([NOTHING + 1, 3, 3], dim=-1)
        return logits, torch.cat([pos[seeds] + offsets, sizes.sigmoid()], dim=-1)


def fresh_scene() -> Data:
    """One to four shapes in an 8 x 8 room, among stray points."""
    count = int(torch.randint(1, 5, ()))
    cells, kinds, sizes = torch.randperm(9)[:count], torch.randint(NOTHING, (count,)), 0.4 + 0.5 * torch.rand(count, 1)
    centres = torch.cat([torch.stack([cells // 3, cells % 3], 1) * 2.7 + 0.6 * torch.rand(count, 2), sizes], dim=1)
    parts = [
        shapes.surface(int(k), int(300 * s)) * s + centre for k, s, centre in zip(kinds, sizes, centres, strict=True)
    ]
    low, high = torch.stack([torch.stack(part.aminmax(dim=0)) for part in parts]).unbind(1)
    strays = torch.rand(12, 3) * torch.tensor([8.0, 8, 2]) - torch.tensor([1.0, 1, 0])
    return Data(pos=torch.cat([*parts, strays]), kinds=kinds, boxes=torch.cat([low + high, high - low], dim=1) / 2)


def matched_loss(logits: Tensor, boxes: Tensor, scenes: list[Data]) -> Tensor:
    """Hungarian matching gives each object one query; the others must say `NOTHING`."""
    labels, errors = torch.full(logits.shape[:2], NOTHING), []
    for index, scene in enumerate(scenes):
        distances = (boxes[index, :, None] - scene.boxes).abs().sum(2)
        queries, objects = linear_sum_assignment((distances - logits[index].softmax(1)[:, scene.kinds]).detach())
        labels[index, queries] = scene.kinds[objects]
        errors.append(distances[queries, objects])
    return cross_entropy(logits.mT, labels, torch.tensor([1.0] * NOTHING + [0.3])) + torch.cat(errors).mean()


def overlap(first: Tensor, second: Tensor) -> Tensor:
    """Intersection over union of every pair of boxes."""
    (centre, half), (other_centre, other_half) = first[:, None].split(3, dim=2), second.split(3, dim=1)
    sides = (centre + half).minimum(other_centre + other_half) - (centre - half).maximum(other_centre - other_half)
    shared = sides.clamp(min=0).prod(2)
    return shared / (8 * half.prod(2) + 8 * other_half.prod(1) - shared)


def average_precision(logits: Tensor, boxes: Tensor, scenes: list[Data]) -> float:
    """A detection is right if it is the first of an object's class to overlap it by half. No suppression is used."""
    scores, kinds = logits.softmax(2)[:, :, :NOTHING].max(2)
    right = torch.zeros_like(scores)
    for index, scene in enumerate(scenes):
        hits = (overlap(boxes[index], scene.boxes) > 0.5) & (kinds[index, :, None] == scene.kinds)
        right[index, (hits * scores[index, :, None]).argmax(0)[hits.any(0)]] = 1
    right = right.flatten()[scores.flatten().argsort(descending=True)]
    precision = right.cumsum(0) / torch.arange(1, len(right) + 1)
    return float((precision * right).sum()) / sum(len(scene.kinds) for scene in scenes)


def main() -> None:
    steps = options(__doc__, steps=1500).parse_args().steps
    torch.manual_seed(0)
    model = Detector()

    def fresh_loss() -> Tensor:
        scenes = [fresh_scene() for _ in range(12)]
        layers = zip(*model(Batch.from_data_list(scenes)), strict=True)
        return torch.stack([matched_loss(logits, boxes, scenes) for logits, boxes in layers]).mean()

    train(model, fresh_loss, steps)
    with torch.no_grad():
        scenes = [fresh_scene() for _ in range(300)]
        logits, boxes = model(Batch.from_data_list(scenes))
        print(f"AP at IoU 0.5 on 300 freshly generated scenes: {average_precision(logits[-1], boxes[-1], scenes):.3f}")


if __name__ == "__main__":
    main()
