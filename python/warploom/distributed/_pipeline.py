"""An all-gather and a reduce-scatter that overlap the work on their parts.

In step s a rank sends to the one s ahead, and receives from the one s behind, so no link carries
two transfers at once. A share may travel in several stripes of its rows.
"""

import contextlib
from collections.abc import Callable, Sequence
from types import EllipsisType

import torch
from torch import Tensor

from warploom.distributed._peers import Peers, Wait
from warploom.distributed._symmetric import MOST_STRIPES, SymmetricLink

Rows = slice | EllipsisType
Work = Callable[[list[Tensor], int, Rows], None]  # On these rows of this rank's share.


class _PlainLink:
    """The sends and receives of the group's back end."""

    def __init__(self, peers: Peers, shares: Sequence[Tensor]) -> None:
        self._peers = peers
        self.inboxes = [share.new_empty((peers.size, *share.shape)) for share in shares]

    def send(self, step: int, rows: Rows, sources: Sequence[Tensor]) -> Wait:
        behind = (self._peers.rank - step) % self._peers.size
        return self._peers.shift(step, sources, [inbox[behind][rows] for inbox in self.inboxes])

    def close(self) -> None:
        pass


def _open(peers: Peers, shares: Sequence[Tensor]) -> contextlib.closing[_PlainLink | SymmetricLink]:
    """A link whose inboxes, each [ranks, *share's shape], hold until the next is opened."""
    return contextlib.closing(SymmetricLink.open(peers, shares) or _PlainLink(peers, shares))


def _transfers(peers: Peers, share: Tensor, stripes: int) -> list[tuple[int, Rows]]:
    parts: list[Rows] = [...]
    if stripes > 1 and (count := len(share)):
        height = -(-count // min(stripes, MOST_STRIPES))
        parts = [slice(top, top + height) for top in range(0, count, height)]
    return [(step, rows) for step in range(1, peers.size) for rows in parts]


def gather_and_consume(
    peers: Peers, shares: Sequence[Tensor], consume: Work, stripes: int = 1
) -> list[Tensor]:
    """Works on its own shares while the others arrive. Returns the inboxes, but for its own row."""
    with _open(peers, shares) as link:
        transfers = _transfers(peers, shares[0], stripes)
        waits = [link.send(step, rows, [x[rows] for x in shares]) for step, rows in transfers]
        consume(list(shares), peers.rank, ...)
        for (step, rows), wait in zip(transfers, waits, strict=True):
            wait()
            behind = (peers.rank - step) % peers.size
            consume([inbox[behind][rows] for inbox in link.inboxes], behind, rows)
        return link.inboxes


def produce_and_scatter(
    peers: Peers, produce: Work, outs: Sequence[Tensor], stripes: int = 1
) -> None:
    """Makes its own terms last, while the others leave. Each sum is rounded once, in rank order."""
    with _open(peers, outs) as link:
        waits = []
        for step, rows in _transfers(peers, outs[0], stripes):
            terms = [out.new_empty(out[rows].shape) for out in outs]
            produce(terms, (peers.rank + step) % peers.size, rows)
            waits.append(link.send(step, rows, terms))
        produce([inbox[peers.rank] for inbox in link.inboxes], peers.rank, ...)
        for wait in waits:
            wait()
        for inbox, out in zip(link.inboxes, outs, strict=True):
            torch.sum(inbox, 0, dtype=out.dtype, out=out)
