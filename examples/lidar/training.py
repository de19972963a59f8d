"""Training against the clock, in one process or under `torchrun`."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event

import torch
from torch import Tensor, distributed, nn
from torch.nn.functional import one_hot
from torch_geometric.data import Batch
from torch_geometric.loader import DataLoader
from tqdm import tqdm

from lidar.crops import CROPS_PER_BATCH, NOT_GROUND, Crops
from lidar.model import Model
from lidar.muon import Muon
from lidar.task import GROUND, UNSCORED

_PEAK_RATE, _WARM_UP, _WEIGHT_DECAY = 4.5e-3, 0.04, 0.05


def _loss(logits: Tensor, batch: Batch, ground: int) -> Tensor:
    """Cross-entropy plus a soft IoU. Each crop counts by the root of its size, so that sparse ones are heard."""
    weights = (batch.y != UNSCORED) * batch.ptr.diff().float().rsqrt()[batch.batch]
    weights = weights / weights.sum().clamp(min=1e-6)
    penalty = 0.0
    if ground != UNSCORED:
        penalty = -(weights * (batch.y == NOT_GROUND)) @ (1.001 - logits.softmax(1)[:, ground]).log()
    weights = weights * (batch.y >= 0)
    truth, log_shares = one_hot(batch.y.clamp(min=0), logits.shape[1]), logits.log_softmax(1)
    shares = log_shares.exp()
    iou = (weights @ (shares * truth) + 0.01) / (weights @ (shares + truth - shares * truth) + 0.01)
    return penalty + 1 - iou.mean() - weights @ (log_shares * truth).sum(1)


def _optimizers(model: nn.Module) -> list[torch.optim.Optimizer]:
    """Muon for the matrices, and AdamW for vectors and for matrices too thin to gain from it."""
    matrices, others = [], []
    for parameter in model.parameters():
        (matrices if parameter.dim() == 2 and min(parameter.shape) > 8 else others).append(parameter)
    settings = {"lr": _PEAK_RATE, "weight_decay": _WEIGHT_DECAY}
    return [Muon(matrices, **settings), torch.optim.AdamW(others, betas=(0.9, 0.98), fused=True, **settings)]


@contextmanager
def stop_requests() -> Iterator[Event]:
    """Within the block, Ctrl-C and a scheduler's SIGTERM only set the event."""
    stop = Event()
    handlers = {number: signal.signal(number, lambda *_: stop.set()) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield stop
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def fit(model: Model, crops: Crops, minutes: float, stop: Event) -> None:
    """Train for about that long, or until `stop` is set in any process."""
    network, device = model.network, next(model.network.parameters()).device
    is_silent = distributed.is_initialized() and distributed.get_rank() > 0
    if distributed.is_initialized():
        network = nn.parallel.DistributedDataParallel(network)
    optimizers, ground = _optimizers(network), model.task.label(GROUND)
    started, done, average_loss = None, 0.0, None
    layout = "training {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
    with tqdm(total=1.0, bar_format=layout, disable=is_silent, mininterval=1) as bar:
        for step, batch in enumerate(DataLoader(crops, batch_size=CROPS_PER_BATCH)):
            batch = batch.to(device)
            loss = _loss(network(batch), batch, ground)
            network.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(network.parameters(), 1.0, foreach=True)
            for optimizer in optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = _PEAK_RATE * min(done / _WARM_UP, 1 - done)
                optimizer.step()

            started = started or time.monotonic()  # The first step may have compiled kernels.
            state = torch.tensor([(time.monotonic() - started) / (60 * minutes), stop.is_set()], device=device)
            if distributed.is_initialized():  # Every process must take the same steps at the same rates.
                distributed.all_reduce(state, distributed.ReduceOp.MAX)
            done = min(state[0].item(), 1.0)
            average_loss = loss.item() if average_loss is None else 0.95 * average_loss + 0.05 * loss.item()
            bar.set_postfix(step=step + 1, loss=f"{average_loss:.3f}", refresh=False)
            bar.update(done - bar.n)
            if state[1]:
                stop.set()
            if done == 1 or state[1]:
                break
