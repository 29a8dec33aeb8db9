"""One rank of a trainer talks to the daemon, and all must go on or stop together."""

from collections.abc import Callable
from typing import TypeVar

import torch.distributed as dist

from weighbridge.trainer.shards import on_first_rank

T = TypeVar("T")


def from_first_rank(work: Callable[[], T], group: dist.ProcessGroup | None) -> T:
    """Every rank gets the result, or the error. The first begins only when all have come here."""
    return on_first_rank(None, lambda _: work(), group) if dist.is_initialized() else work()
