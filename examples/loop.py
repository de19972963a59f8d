"""The training loop of the short examples."""

import argparse
from collections.abc import Callable

import torch
from torch import Tensor, nn
from tqdm import trange


def options(description: str | None, steps: int) -> argparse.ArgumentParser:
    """A command line with `--steps`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--steps", type=int, default=steps, help=f"training steps (default: {steps})")
    return parser


def train(model: nn.Module, fresh_loss: Callable[[], Tensor], steps: int, rate: float = 3e-3) -> None:
    """Minimise `fresh_loss`, which draws a new batch each time, and leave `model` in eval mode."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps, pct_start=0.15)
    for _ in (bar := trange(steps, mininterval=1)):
        optimizer.zero_grad()
        loss = fresh_loss()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        schedule.step()
        bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
    model.eval()
