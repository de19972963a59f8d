"""What a `with` block has chosen for this thread's calls.

Checkpointing repeats a forward during backward, often after the block has ended or on another thread. So each block
notes the autograd nodes made inside it, and a repeat gets the settings of the node that asked for it.
"""

import math
import os
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch


class Settings(NamedTuple):
    kernels: bool
    attention_backend: str | None = None
    fusion: bool = True


@dataclass
class _Span:
    settings: Settings
    thread: int
    first_node: int
    end_node: float = math.inf


_DEFAULT = Settings(kernels=os.environ.get("POINTGRAPH_DISABLE_KERNELS", "") in ("", "0"))
_spans: deque[_Span] = deque(maxlen=1024)


class _Chosen(threading.local):
    settings = _DEFAULT
    backward_id = -1
    """The backward pass during which they were chosen, or -1."""


_chosen = _Chosen()


def current() -> Settings:
    """The settings for a call made now."""
    if torch.compiler.is_compiling() or not _spans or torch._C._current_graph_task_id() == _chosen.backward_id:
        return _chosen.settings
    node = torch._C._current_autograd_node()
    serves_all_threads = isinstance(threading.current_thread(), threading._DummyThread)  # Autograd's, for a GPU.
    for span in reversed(_spans.copy()):
        is_ours = serves_all_threads or span.thread == threading.get_ident()
        if is_ours and node is not None and span.first_node <= node._sequence_nr() < span.end_node:
            return span.settings
    return _DEFAULT


@contextmanager
def use(settings: Settings) -> Iterator[None]:
    """Apply `settings` inside the block."""
    previous, span = (_chosen.settings, _chosen.backward_id), None
    _chosen.settings = settings
    if not torch.compiler.is_compiling():
        _chosen.backward_id = torch._C._current_graph_task_id()
        hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
        if not hooks or hooks[0].__module__ != "torch.utils.checkpoint":  # Else the repeat enters this block again.
            _spans.append(span := _Span(settings, threading.get_ident(), torch.autograd._get_sequence_nr()))
    try:
        yield
    finally:
        _chosen.settings, _chosen.backward_id = previous
        if span is not None:
            span.end_node = torch.autograd._get_sequence_nr()
