import pytest
import torch

from pointgraph.kernels.cpu import edges as kernel

TASK = kernel._EDGES_PER_TASK
TARGETS = {
    "sorted, with gaps at both ends": lambda: torch.randint(5, 90_000, (3 * TASK + 7,)).sort().values,
    "one hub over several tasks": lambda: torch.full((2 * TASK + 1,), 17),
    "sorted only within each task": lambda: torch.arange(TASK).repeat(3),
    "one pair out of order": lambda: torch.cat([torch.arange(2 * TASK + 5), torch.tensor([3])]),
    "shuffled": lambda: torch.randint(100_000, (3 * TASK,)),
}


@pytest.mark.parametrize("name", TARGETS)
def test_edges_are_grouped_by_target(name):
    with torch.device("cpu"):
        target = TARGETS[name]()
        edge_index = torch.stack([torch.randint_like(target, 50), target])
    edges, (ptr, neighbor, edge_id) = kernel.prepare(edge_index, 50, 100_000, None, None)
    assert edges.long().equal(edge_index) and edge_id.long().equal(target.argsort(stable=True))
    assert neighbor.long().equal(edge_index[0, edge_id])
    assert ptr[0] == 0 and ptr.diff().long().equal(target.bincount(minlength=100_000))


@pytest.mark.parametrize("place", [0, TASK - 1, TASK, -1])
@pytest.mark.parametrize("index", [-1, -(2**40), 2 * TASK, 2**32 + 5])
def test_a_bad_target_is_found_in_any_task(place, index):
    edge_index = torch.arange(2 * TASK, device="cpu").repeat(2, 1)
    edge_index[1, place] = index
    assert kernel.prepare(edge_index, 2 * TASK, 2 * TASK, None, None) is None
