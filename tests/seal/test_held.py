"""A seal covers a module's tensors wherever its helpers keep them. One that it missed could change unseen."""

from collections import deque

import pytest
import torch

from tests.verify import engine
from weighbridge.checker.model.seal.held import lone_parameters, own_tensors
from weighbridge.checker.report import TARGET

CODES = torch.ones(2)


class Helper:
    def __init__(self, **fields):
        vars(self).update(fields)

    def method(self):
        pass


class Slotted:
    __slots__ = ("codes",)

    def __init__(self, codes):
        self.codes = codes


class Group(Helper):
    def all_reduce(self):
        pass


def closure_of(held):
    return lambda: held


def linear(**facts):
    return engine.module({"weight": torch.ones(2, 2)}, sizes=[1, 2], **facts)


HIDING_PLACES = {
    "extra": CODES,
    "extra.1": (1, CODES),
    "extra.0": deque([CODES]),
    "extra.key": {"key": CODES},
    "extra.codes": Slotted(CODES),
    "extra.held": closure_of(CODES),
    "extra.__self__.codes": Helper(codes=CODES).method,
    "extra._buffers": Helper(_buffers=CODES),
    "extra.table_config": Helper(table_config=CODES),
    "extra.a.b": Helper(a=Helper(b=CODES)),
    "extra.a.b.c.d": Helper(a=Helper(b=Helper(c=Helper(d=CODES)))),
}


@pytest.mark.parametrize("name", HIDING_PLACES)
def test_a_lone_tensor_is_found_on_the_module_and_on_its_parameter(name):
    assert own_tensors(linear(extra=HIDING_PLACES[name]), TARGET, "").keys() == {"weight", name}
    assert lone_parameters(linear(extra=HIDING_PLACES[name])) is None
    module = linear()
    module.weight.extra = HIDING_PLACES[name]
    assert own_tensors(module, TARGET, "").keys() == {"weight", f"weight.{name}"}
    assert lone_parameters(module) is None


def test_a_buffer_is_found():
    module = linear()
    module.register_buffer("codes", CODES, persistent=False)
    assert own_tensors(module, TARGET, "").keys() == {"weight", "codes"}
    assert lone_parameters(module) is None


@pytest.mark.parametrize("own", [{}, {"codes": CODES}], ids=["only parameters", "an attribute too"])
def test_configs_and_communicators_are_left_out(own):
    module = linear(group=Group(buffer=torch.ones(3)), quant_config=Helper(table=torch.ones(4)), **own)
    found = own_tensors(module, TARGET, "layer.")
    assert {entry.name for entry in found.values()} == {"layer.weight", *(f"layer.{name}" for name in own)}
    assert found["weight"].tensor is module.weight
    assert (lone_parameters(module) is None) == bool(own)


def test_a_workspace_is_left_out():
    module = engine.module({"weight": torch.ones(2, 2), "bias": torch.ones(2), "workspace": torch.zeros(4)})
    assert list(own_tensors(module, TARGET, "layer.")) == ["weight", "bias"]


def test_a_helper_that_cannot_be_looked_into_does_not_stop_the_seal():
    class Proxy:
        @property
        def __dict__(self):
            raise RuntimeError("nothing is behind it yet")

    assert own_tensors(linear(extra=Proxy()), TARGET, "").keys() == {"weight"}
    assert lone_parameters(linear(extra=Proxy())) is None


def freed():
    tensor = torch.ones(4, 4)
    tensor.untyped_storage().resize_(32)
    return tensor


@pytest.mark.parametrize("make", [freed, lambda: torch.ones(2, 2, device="meta"), torch.eye(2).to_sparse])
def test_a_parameter_whose_bytes_are_not_all_there_is_not_read_as_its_twin_was(make):
    module = linear()
    module.weight = torch.nn.Parameter(make())
    assert lone_parameters(module) is None
