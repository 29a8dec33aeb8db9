"""Keeps the ledger of what arrived at an engine's target model in step with the engine."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from torch import nn

from weighbridge.agent import settings
from weighbridge.agent.base import Lifecycle
from weighbridge.checker.errors import WrongState
from weighbridge.checker.report import TARGET
from weighbridge.checker.verify.surveying.loads import arrivals
from weighbridge.checker.verify.surveying.loads.ledger import LEDGERS, Ledger

if TYPE_CHECKING:
    from weighbridge.checker.model.describe import Describer


def _is_on() -> bool:
    return bool(settings.text("WEIGHBRIDGE_ADDRESS")) and settings.flag("WEIGHBRIDGE_RECEIVED", default=True)


@contextmanager
def watching(root: nn.Module, describe: Callable[[], "Describer"], tensors: Iterable[Any]) -> Iterator[Iterable[Any]]:
    """What an adapter gives to the seal's `follow`."""
    ledger = LEDGERS.get(root)
    if ledger is None and _is_on() and (describer := describe()).model == TARGET:
        place = describer.hints.placement
        ledger = LEDGERS[root] = Ledger((place.tp_rank, place.tp_size))
    with (
        ledger.recording(tensors) if ledger else nullcontext(tensors) as recorded,
        arrivals.watching(root, describe, recorded) as watched,
    ):
        yield watched


class Arrivals:
    """Made once the engine is up."""

    def __init__(self, target: Any, lifecycle: Lifecycle) -> None:
        self._life = lifecycle
        self._ledger: Ledger | None = None
        if isinstance(target, nn.Module) and (target in LEDGERS or _is_on()):
            # An engine that starts on dummy weights has had no load yet.
            self._ledger = LEDGERS.setdefault(target, Ledger())
            self._ledger.start()
            self._seen = self._updates(), self._ledger.loads

    def document(self) -> bytes:
        if self._ledger is None:
            raise WrongState("the engine does not record what arrives: that takes a plugin, and WEIGHBRIDGE_RECEIVED=1")
        self.notice_update()
        return self._ledger.received().to_document()

    def notice_update(self) -> None:
        if self._ledger and not self._life.updating and self._updates() != self._seen[0]:
            if self._ledger.loads == self._seen[1]:
                self._ledger.forget("the last update brought nothing through the target model's loader")
            self._seen = self._updates(), self._ledger.loads

    def note_serving(self) -> None:
        if self._ledger:
            self._ledger.note_serving()

    def note_restore(self) -> None:
        if self._ledger:
            self._ledger.forget("the weights were restored from a snapshot, and none have arrived since")

    def _updates(self) -> int:
        return self._life.update_count - self._life.repack_count
