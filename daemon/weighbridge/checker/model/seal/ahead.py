"""Starts the CPU's threads on a module while Python still works out how it must be read.

They read it as its twin in an earlier layer was read. A wrong guess costs a second reading, and changes no sum.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import nn

from weighbridge.checker.fingerprint.tensors import Batch, unreadable
from weighbridge.checker.model.seal.forms import MOST_FORMS, NO_DIGITS, Form, form_of, span_of
from weighbridge.checker.pauses import is_sliced


class _Guess(NamedTuple):
    jobs: Sequence[tuple[int, int, tuple[int, ...]]]
    """For each, the place of its parameter, its offset in that, and its other fields."""
    size: int


_GUESSES: dict[object, _Guess] = {}


def collect(
    batch: Batch, add: Callable[[], object], meanwhile: Callable[[], object], module: nn.Module, name: str
) -> None:
    """As `add()` and then `batch.collect(meanwhile)`. `name` tells the module, and the side of the step."""
    if is_sliced() or torch.get_num_threads() == 1:
        add()
        batch.collect(meanwhile)
        return
    held = [one for one in module._parameters.values() if one is not None and one.is_cpu and not unreadable(one)]
    forms, addresses = [form_of(one) for one in held], [one.data_ptr() for one in held]
    key = name.translate(NO_DIGITS), *forms
    guess, jobs = _GUESSES.get(key), None
    if guess is None:
        add()
        batch.collect(meanwhile)
    else:
        jobs = [(addresses[at] + offset, *rest) for at, offset, rest in guess.jobs]
        batch.collect_ahead(jobs, guess.size, lambda: (add(), meanwhile()))
    if batch.host_jobs != jobs:
        if len(_GUESSES) >= MOST_FORMS:
            _GUESSES.clear()
        _GUESSES.pop(key, None)
        if guess := _guess_from(batch, forms, addresses):
            _GUESSES[key] = guess


def _guess_from(batch: Batch, forms: list[Form], addresses: list[int]) -> _Guess | None:
    """None unless each job reads within a parameter, and so can read any other of that form."""
    jobs = []
    for job in batch.host_jobs:
        offsets = enumerate(job.address - address for address in addresses)
        inside = [(at, offset) for at, offset in offsets if 0 <= offset <= span_of(forms[at]) - job.span]
        if not inside:
            return None
        jobs.append((*inside[0], job[1:]))
    return _Guess(jobs, batch.size) if jobs else None
