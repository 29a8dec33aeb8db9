"""How the ranks of a server tell each other things.

They post to torch.distributed's key-value store and never enter a collective, so a rank that raises, lags or lacks
the plugin cannot hang the others, and pipeline stages need not be at the same step.
"""

import torch.distributed as dist


class Board:
    def __init__(self, *, own_connection: bool = False) -> None:
        """`own_connection` is for another thread, which must not wait behind the scheduler's use of the store."""
        self.rank: int = dist.get_rank()
        self.size: int = dist.get_world_size()
        # A server of one rank keeps its notes to itself.
        shared = dist.distributed_c10d._get_default_store() if self.size > 1 else dist.HashStore()
        shared = shared.clone() if own_connection else shared  # type: ignore[attr-defined]
        self._store = dist.PrefixStore("weighbridge", shared)

    def add(self, counter: str, amount: int = 0) -> int:
        """Adds to a counter that all ranks share, and returns its value."""
        return int(self._store.add(counter, amount))

    def post(self, topic: str, note: bytes) -> None:
        self._store.set(f"{topic}/{self.rank}", note)  # type: ignore[arg-type]

    def withdraw(self, topic: str) -> None:
        self._store.delete_key(f"{topic}/{self.rank}")

    def read(self, topic: str, rank: int) -> bytes | None:
        """What `rank` posted, without waiting for it."""
        key = f"{topic}/{rank}"
        return self._store.get(key) if self._store.check([key]) else None
