"""A pytest plugin: to Weighbridge's own code, every tensor of a model is on cuda:0, though it stays on the CPU.

    pytest -p tests.support.device_mixing tests/checker/test_compare.py

A test fails if CUDA would refuse what Weighbridge does in it: an operation that mixes devices, `.numpy()` of a device's
tensor, a host pointer given to a device's kernel, or a device's pointer given to the CPU's. `pretending` also counts
launches and waits.
"""

import collections
import contextlib
import sys
from dataclasses import dataclass, field
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from weighbridge.checker.fingerprint import devices
from weighbridge.checker.fingerprint.cpu import decoding
from weighbridge.checker.fingerprint.devices import mapped, reference
from weighbridge.checker.fingerprint.devices.reads import BitsRead
from weighbridge.checker.model.walk.search import Search

DEVICE_PROPERTIES = {"device": torch.device("cuda", 0), "is_cpu": False, "is_cuda": True}
MAY_MIX_DEVICES = {"copy_", "to", "__set__"}
INDEXING = {"__getitem__", "__setitem__"}
WAITING = {"cpu", "item", "tolist", "equal", "nonzero", "__bool__", "__int__", "__float__", "__index__"}


@dataclass
class Seen:
    """What Weighbridge's code has asked of the device. Each is counted by its place in the code."""

    refused: collections.Counter = field(default_factory=collections.Counter)
    launches: collections.Counter = field(default_factory=collections.Counter)
    """Operations that are no mere view or allocation, and copies."""
    waits: collections.Counter = field(default_factory=collections.Counter)
    bytes: int = 0
    """What those operations read and wrote."""


def _storage(tensor):
    """None for a tensor that has no plain memory of its own."""
    with torch._C.DisableTorchFunction():
        if tensor.layout is not torch.strided or tensor.is_meta:
            return None
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return None
        try:
            return tensor.untyped_storage()
        except (RuntimeError, ValueError):
            return None


def on_gpu(tensor):
    return getattr(_storage(tensor), "on_gpu", False)


def put_on_gpu(tensor):
    """Marks the storage, so that all its views are on the device too."""
    if (storage := _storage(tensor)) is not None:
        storage.on_gpu = True


def _tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def _is_cuda(value):
    return isinstance(value, torch.device) and value.type == "cuda"


def _is_cpu(value):
    return isinstance(value, str | torch.device) and str(value) == "cpu"


def _place_in_weighbridge(frame):
    """The module and line of the nearest caller outside torch, if that is Weighbridge's code."""
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "torch":
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "")
    return f"{module}:{frame.f_lineno}" if module.startswith("weighbridge.") else None


def _refusal(name, tensors):
    """Why CUDA would refuse an operation on `tensors`, some of which are on the device, or None."""
    if name in ("numpy", "__array__"):
        return "numpy() of a CUDA tensor"
    if name in MAY_MIX_DEVICES or (name in INDEXING and on_gpu(tensors[0])):
        return None
    return f"{name} mixes devices" if any(tensor.dim() and not on_gpu(tensor) for tensor in tensors) else None


class _Launches(TorchDispatchMode):
    def __init__(self, seen, place):
        super().__init__()
        self._seen, self._place = seen, place

    def __torch_dispatch__(self, function, classes, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not function.is_view and "empty" not in function.__name__:
            self._seen.launches[self._place] += 1
            self._seen.bytes += sum(tensor.nbytes for tensor in _tensors((args, kwargs, result)))
        return result


class _TrackDevices(TorchFunctionMode):
    """Runs Weighbridge's operations on the CPU, and tracks where CUDA would have put each result."""

    def __init__(self, seen, counting):
        super().__init__()
        self._seen, self._counting = seen, counting

    def __torch_function__(self, function, classes, args=(), kwargs=None):
        kwargs = kwargs or {}
        place = _place_in_weighbridge(sys._getframe(1))
        if place is None:
            return function(*args, **kwargs)
        name = function.__name__
        if name == "__get__":
            attribute = function.__self__.__name__
            return (
                DEVICE_PROPERTIES[attribute] if attribute in DEVICE_PROPERTIES and on_gpu(args[0]) else function(*args)
            )

        tensors = _tensors((args, kwargs))
        uses_gpu = any(map(on_gpu, tensors))
        if uses_gpu and (reason := _refusal(name, tensors)):
            self._seen.refused[f"{reason} at {place}"] += 1
        to_gpu = any(map(_is_cuda, (*args, *kwargs.values())))
        to_cpu = name == "cpu" or any(map(_is_cpu, (*args, *kwargs.values())))
        moves = name in ("to", "cpu") and (to_cpu if uses_gpu else to_gpu)
        if (uses_gpu and name in WAITING) or (moves and not kwargs.get("non_blocking")):
            self._seen.waits[place] += 1

        args = ["cpu" if _is_cuda(value) else value for value in args]
        with _Launches(self._seen, place) if self._counting and (uses_gpu or to_gpu) else contextlib.nullcontext():
            result = function(*args, **{key: "cpu" if _is_cuda(value) else value for key, value in kwargs.items()})
            if isinstance(result, torch.Tensor) and tensors and (to_cpu if on_gpu(tensors[0]) else to_gpu):
                result = result.clone()  # A move between devices is a copy.
        if (to_gpu or uses_gpu) and not to_cpu and name != "copy_":
            for tensor in _tensors(result):
                put_on_gpu(tensor)
        return result


def _held(read):
    return [read.tensor] if isinstance(read, BitsRead) else [one.tensor for one in read.coded.fields if one]


def _on_the_cpu(reads, out, base):
    with torch._C.DisableTorchFunction():
        reference.run(reads, out, base)


@contextlib.contextmanager
def pretending(kernel=_on_the_cpu, *, counting=False):
    """`kernel` stands in for the device's. Yields what is seen."""
    seen, find, begin = Seen(), Search._tensor, decoding.Decoder.__init__

    def find_and_mark(self, *args):
        for entry in find(self, *args):
            put_on_gpu(entry.tensor)
            yield entry

    def on_device(reads, out, base):
        if not all(map(on_gpu, (out, *(tensor for read in reads for tensor in _held(read))))):
            seen.refused["a host pointer in the device's kernel"] += 1
        kernel(reads, out, base)

    def on_host(self, coded):
        if any(on_gpu(one.tensor) for one in coded.fields if one):
            seen.refused["a device's pointer in the CPU's kernel"] += 1
        begin(self, coded)

    with (
        mock.patch.object(Search, "_tensor", find_and_mark),
        mock.patch.object(decoding.Decoder, "__init__", on_host),
        mock.patch.object(devices, "kernel_for", lambda device: on_device),
        mock.patch.object(mapped, "_asker", lambda device: None),
        _TrackDevices(seen, counting),
    ):
        yield seen


@pytest.fixture(autouse=True)
def models_on_gpu():
    with pretending() as seen:
        yield
    if seen.refused:
        pytest.fail("CUDA would refuse: " + "; ".join(seen.refused), pytrace=False)
