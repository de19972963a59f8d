"""What every prepared pattern has."""

from abc import abstractmethod
from collections.abc import Mapping

import torch
from torch import Tensor

from pointgraph.inputs.clouds import Clouds
from pointgraph.runtime.checks import require
from pointgraph.runtime.devices import Movable


class Pattern(Movable):
    """Who may attend to whom, checked and built once for any number of layers.

    `Graph` makes one from an `edge_index`, and a neighbourhood makes one when called on points. A pattern keeps
    copies, so later changes to the tensors it came from do not reach it.
    """

    cutoff: float | None = None
    """The length at which the edges of a graph have faded to nothing."""

    def __init__(self, query_clouds: Clouds, key_clouds: Clouds) -> None:
        self.query_clouds, self.key_clouds = query_clouds, key_clouds

    @abstractmethod
    def tensors(self) -> dict[str, Tensor]:
        """A pattern among one set of points, as the inputs of an exported program."""

    @abstractmethod
    def with_tensors(self, tensors: Mapping[str, Tensor]) -> "Pattern":
        """During export: a pattern of this kind, from the `tensors` of any other."""

    @abstractmethod
    def _stays_within(self, query_batch: Tensor, key_batch: Tensor) -> Tensor:
        """Whether no query reaches a key of another cloud, as a scalar tensor."""

    def check_fits(self, name: str, queries: Clouds, keys: Clouds) -> None:
        """Refuse tokens other than those the pattern was made for."""
        if queries is self.query_clouds and keys is self.key_clouds:
            return
        if self.query_clouds.num_rows != queries.num_rows or self.key_clouds.num_rows != keys.num_rows:
            raise ValueError(
                f"`{name}` was prepared for {self.query_clouds.num_rows} queries and {self.key_clouds.num_rows} keys, "
                f"but got {queries.num_rows} and {keys.num_rows}; prepare it for these tokens"
            )
        if self.query_clouds.device != queries.device:
            raise ValueError(
                f"`{name}` is on {self.query_clouds.device} but the tokens are on {queries.device}; use its `to` method"
            )
        if queries.is_single and keys.is_single:
            return
        for clouds in (queries,) if keys is queries else (queries, keys):
            clouds.check(may_wait=False)
        if self.query_clouds.is_single and self.key_clouds.is_single:
            message = f"`{name}` links points of different clouds; prepare it with their `batch`"
            require(self._stays_within(queries.batch, keys.batch), message)
            return
        message = f"`{name}` was prepared for another `batch`; prepare it for these tokens"
        require((self.query_clouds.batch == queries.batch).all(), message)
        if self.key_clouds is not self.query_clouds or keys is not queries:
            require((self.key_clouds.batch == keys.batch).all(), message)


def copy_pair(first: Clouds, second: Clouds, device: torch.device) -> tuple[Clouds, Clouds]:
    """Copies of both on `device`; one object if they were one."""
    copied = first.copy_to(device)
    return copied, copied if second is first else second.copy_to(copied.device)
