"""How the ranks agree between steps on what to do next."""

import time
from collections.abc import Callable

from slurmkit.train.peers import Peers

_SLOW = 1 << 30
_SLOW_TURN_S = 0.25


class Agreement:
    """Between quick steps, the answer is read one step later, so that no step waits for a round trip.

    After a slow step the round trip costs nothing, and another step might not fit before the deadline.
    """

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._answer: Callable[[], int] | None = None
        self._slow = True  # As last agreed, so all ranks wait at the same steps.
        self._asked_at = time.monotonic()

    def reach(self, flags: int) -> int:
        """The bits that any rank has set. Collective. A rank sets a bit again until it is acted on."""
        if agreed := self.collect():
            return agreed
        previous, self._asked_at = self._asked_at, time.monotonic()
        self._answer = self._peers.start_union(flags | _SLOW * (self._asked_at - previous > _SLOW_TURN_S))
        return self.collect() if self._slow or self._peers.world_size == 1 else 0

    def collect(self) -> int:
        answer, self._answer = self._answer, None
        if answer is None:
            return 0
        agreed = answer()
        self._slow = bool(agreed & _SLOW)
        return agreed & ~_SLOW
