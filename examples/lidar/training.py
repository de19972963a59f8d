"""Training against the clock, in one process or under `torchrun`."""

import time

import torch
from torch import Tensor, distributed, nn
from torch.nn.functional import one_hot
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader
from tqdm import tqdm

from lidar.crops import DENSITIES, Crops
from lidar.model import SETTINGS
from lidar.muon import Muon
from lidar.scans import UNSCORED
from pointgraph import PointUNet

_PEAK_RATE, _WARM_UP, _WEIGHT_DECAY = 4.5e-3, 0.04, 0.05


def _loss(logits: Tensor, batch: Batch) -> Tensor:
    """Cross-entropy plus a soft IoU. Each crop counts by the root of its size, so that sparse ones are heard."""
    weights = (batch.y != UNSCORED) * batch.ptr.diff().float().rsqrt()[batch.batch]
    weights = weights / weights.sum().clamp(min=1e-6)
    truth, log_shares = one_hot(batch.y.clamp(min=0), logits.shape[1]), logits.log_softmax(1)
    shares = log_shares.exp()
    iou = (weights @ (shares * truth) + 0.01) / (weights @ (shares + truth - shares * truth) + 0.01)
    return 1 - iou.mean() - weights @ (log_shares * truth).sum(1)


def _optimizers(model: nn.Module) -> list[torch.optim.Optimizer]:
    """Muon for the matrices, and AdamW for vectors and for matrices too thin to gain from it."""
    matrices, others = [], []
    for parameter in model.parameters():
        (matrices if parameter.dim() == 2 and min(parameter.shape) > 8 else others).append(parameter)
    settings = {"lr": _PEAK_RATE, "weight_decay": _WEIGHT_DECAY}
    return [Muon(matrices, **settings), torch.optim.AdamW(others, betas=(0.9, 0.98), fused=True, **settings)]


def fit(scans: list[Data], minutes: float, device: torch.device, seed: int) -> PointUNet:
    """A model trained on `scans` for about that long."""
    rank = distributed.get_rank() if distributed.is_initialized() else 0
    torch.manual_seed(seed + rank)
    model = PointUNet(**SETTINGS).to(device)
    network = nn.parallel.DistributedDataParallel(model) if distributed.is_initialized() else model
    optimizers = _optimizers(model)
    started, done, average_loss = None, 0.0, None
    layout = "training {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
    with tqdm(total=1.0, bar_format=layout, disable=rank > 0, mininterval=1) as bar:
        for step, batch in enumerate(DataLoader(Crops(scans), batch_size=len(DENSITIES))):
            batch = batch.to(device)
            loss = _loss(network(batch), batch)
            model.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            for optimizer in optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = _PEAK_RATE * min(done / _WARM_UP, 1 - done)
                optimizer.step()

            started = started or time.monotonic()  # The first step may have compiled kernels.
            clock = torch.tensor((time.monotonic() - started) / (60 * minutes), device=device)
            if distributed.is_initialized():  # Every process must take the same steps at the same rates.
                distributed.broadcast(clock, src=0)
            done = min(clock.item(), 1.0)
            average_loss = loss.item() if average_loss is None else 0.95 * average_loss + 0.05 * loss.item()
            bar.set_postfix(step=step + 1, loss=f"{average_loss:.3f}", refresh=False)
            bar.update(done - bar.n)
            if done == 1:
                break
    return model
