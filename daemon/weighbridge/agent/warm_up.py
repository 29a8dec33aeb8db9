"""What is done before an engine serves: the kernels are made ready, and its first batches show what is scratch."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from weighbridge.agent.base import Engine
from weighbridge.agent.describe import device_of
from weighbridge.checker import WeightChecker
from weighbridge.checker.preparation import prepare

_log = logging.getLogger("weighbridge.agent")


def prepare_kernels(checker: WeightChecker) -> None:
    """The engine must start, whatever becomes of them."""
    try:
        for device in {device_of(model) for model in checker.models().values()}:
            prepare(device)
    except Exception:
        _log.exception("Weighbridge could not get its kernels ready")


@contextmanager
def watching_for_scratch(checker: WeightChecker, engine: Engine) -> Iterator[None]:
    """The batch must run, and its own errors must surface, whatever becomes of the checker's half."""
    warm_up = checker.warming_up()
    try:
        warm_up.__enter__()
    except Exception:
        _log.exception("Weighbridge could not watch the warm-up")
        yield
        return
    yield
    try:
        engine.wait_for_device()
        warm_up.__exit__(None, None, None)
    except Exception:
        _log.exception("Weighbridge could not watch the warm-up")
