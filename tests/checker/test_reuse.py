"""A checker uses its list of tensors again while nothing has moved. A new checker, which searches, is the oracle."""

import fnmatch
import functools
import gc
import types
import weakref
from collections import OrderedDict, deque

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.checker.quantisers import holder, normal
from weighbridge.checker import Hints, WeightChecker
from weighbridge.checker.model.walk import listing
from weighbridge.checker.names import Patterns


class Slotted:
    __slots__ = ("held", "spare")


def new():
    return torch.ones(4, 4)


def closure(tensor):
    def function():
        return tensor

    return function


def tangle():
    """It holds tensors, and has room for more, in every way that a search knows."""
    model = nn.ModuleDict({name: holder(weight=normal(4, 4, seed=seed)) for seed, name in enumerate("ab")})
    model.c = holder(weight=model.a.weight.data)
    model.a.register_buffer("table", new(), persistent=False)
    model.a.register_buffer("saved", new())
    model.a.register_parameter("bias", None)
    model.b.weight.note = None
    model.b.phases = torch.full((4,), 1j)
    model.slotted = Slotted()
    model.slotted.held = new()
    model.mapping = {"x": new()}
    model.helper = types.SimpleNamespace(
        list=[new()], empty=[], numbers=[1, 2], ordered=OrderedDict(x=new()), queue=deque(), nothing=None, counter=0,
        function=closure(new()), late=closure(None), partial=functools.partial(print, end=None), set=set(),
        proxy=types.MappingProxyType({"x": new()}), inner=types.SimpleNamespace(), pair=(1, [2]),
    )  # fmt: skip
    return model


def rename(mapping, old, name):
    mapping[name] = mapping.pop(old)


def set_data(tensor, data):
    tensor.data = data


CHANGES = {
    "parameter replaced": lambda m: setattr(m.b, "weight", nn.Parameter(new())),
    "parameter added": lambda m: setattr(m.b, "extra", nn.Parameter(new())),
    "absent parameter set": lambda m: setattr(m.a, "bias", nn.Parameter(new())),
    "parameter removed": lambda m: delattr(m.b, "weight"),
    "parameter renamed": lambda m: rename(m.b._parameters, "weight", "kernel"),
    "parameter made a buffer": lambda m: m.b._buffers.update(weight=m.b._parameters.pop("weight")),
    "persistence exchanged": lambda m: m.a._non_persistent_buffers_set.symmetric_difference_update({"table", "saved"}),
    "tied": lambda m: setattr(m.b, "weight", m.a.weight),
    "untied": lambda m: set_data(m.c.weight, m.c.weight.clone()),
    "data rebound": lambda m: set_data(m.b.weight, new()),
    "transposed in place": lambda m: m.b.weight.t_(),
    "narrowed in place": lambda m: set_data(m.b.weight, m.b.weight.data[:2]),
    "viewed as another dtype": lambda m: set_data(m.b.weight, m.b.weight.data.view(torch.int32)),
    "conjugated": lambda m: set_data(m.b.phases, m.b.phases.conj()),
    "memory freed": lambda m: m.b.weight.untyped_storage().resize_(0),
    "module added": lambda m: m.add_module("d", holder(weight=new())),
    "module replaced": lambda m: m.add_module("b", holder(weight=new())),
    "module shared": lambda m: m.add_module("b", m.a),
    "modules exchanged": lambda m: m._modules.update(a=m.b, b=m.a),
    "attribute added": lambda m: setattr(m.b, "copy", new()),
    "attributes replaced": lambda m: setattr(m.helper.inner, "x", new()),
    "tensor hung on a tensor": lambda m: setattr(m.b.weight, "note", new()),
    "tensor hung on a bare tensor": lambda m: setattr(m.a.saved, "note", new()),
    "flagged as shuffled": lambda m: setattr(m.b.weight, "is_shuffled", True),
    "item replaced": lambda m: m.helper.list.__setitem__(0, new()),
    "empty list filled": lambda m: m.helper.empty.append(new()),
    "number replaced": lambda m: m.helper.numbers.__setitem__(1, new()),
    "item moved to the next list": lambda m: m.helper.empty.append(m.helper.list.pop()),
    "list in a tuple filled": lambda m: m.helper.pair[1].append(new()),
    "key renamed": lambda m: rename(m.mapping, "x", "y"),
    "ordered dict filled": lambda m: m.helper.ordered.update(y=new()),
    "deque filled": lambda m: m.helper.queue.append(new()),
    "set filled": lambda m: m.helper.set.add(new()),
    "None replaced": lambda m: setattr(m.helper, "nothing", new()),
    "slot filled": lambda m: setattr(m.slotted, "spare", new()),
    "slot replaced": lambda m: setattr(m.slotted, "held", new()),
    "closure rebound": lambda m: setattr(m.helper.function.__closure__[0], "cell_contents", new()),
    "closure filled": lambda m: setattr(m.helper.late.__closure__[0], "cell_contents", new()),
    "partial filled": lambda m: m.helper.partial.keywords.update(end=new()),
    "proxied dict filled": lambda m: gc.get_referents(m.helper.proxy)[0].update(y=new()),
}


def seen(checker):
    walk = checker.walk()
    entries = {
        key: (
            one.name,
            id(one.tensor),
            one.kind,
            id(one.module),
            id(one.parent),
            one.aliases,
            one.shuffled,
            one.identity,
        )
        for key, one in (walk.by_name | walk.left_out).items()
    }
    return entries, walk.unchecked, walk.holes


@pytest.fixture
def searches(monkeypatch):
    made, search = [], listing.list_tensors
    monkeypatch.setattr(listing, "list_tensors", lambda *args: made.append(1) or search(*args))
    return made


def test_a_model_in_which_only_values_and_counters_change_is_searched_once(searches):
    model = tangle()
    checker = WeightChecker(model)
    first = seen(checker)
    model.helper.counter += 1
    model.a.weight.add_(1)
    assert seen(checker) == first
    assert len(searches) == 1


@pytest.mark.parametrize("change", CHANGES)
def test_whatever_moves_is_seen(change):
    model = tangle()
    checker = WeightChecker(model)
    before = seen(checker)
    CHANGES[change](model)
    assert seen(checker) == seen(WeightChecker(model)) != before


def test_a_new_owner_of_scratch_memory_is_seen():
    model, owners = tangle(), []
    checker = WeightChecker(model, hints=lambda: Hints(scratch=owners))
    before = seen(checker)
    for owner in (model.helper, types.SimpleNamespace(pool=model.b.phases)):
        owners.append(owner)
        assert before != (before := seen(checker)) == seen(WeightChecker(model, hints=Hints(scratch=owners)))


def test_skipping_in_one_check_leaves_no_trace_in_the_next():
    model = tangle()
    checker = WeightChecker(model)
    checker.snapshot()
    model.b.weight.add_(1)
    assert checker.compare(skip=["b.weight"]).ok
    assert [finding.tensor for finding in checker.compare().findings] == ["b.weight"]


def test_the_checker_keeps_nothing_of_the_model_alive():
    model = tangle()
    checker = WeightChecker(model)
    checker.snapshot()
    assert checker.compare().ok
    gone = [
        weakref.ref(one) for one in (model.b, model.b.weight, model.b.weight.untyped_storage(), model.helper.list[0])
    ]
    del model["b"], model.helper
    assert [reference() for reference in gone] == [None] * len(gone)


def test_a_search_that_the_engine_ran_across_is_not_used_again(monkeypatch):
    model, turns = tangle(), iter(range(100))
    checker, search = WeightChecker(model), listing.list_tensors

    def overtaken(*args):
        found = search(*args)
        model.helper.empty.append(model.a.saved)
        return found

    with monkeypatch.context() as patch:
        patch.setattr(listing, "slices_so_far", lambda: next(turns))
        patch.setattr(listing, "list_tensors", overtaken)
        checker.walk()
        checker.walk()
    assert seen(checker) == seen(WeightChecker(model))


TEXT = st.text("ab.1", min_size=1, max_size=8)
PATTERN = st.builds(str.__add__, st.sampled_from(["", "", "draft:"]), st.text("ab.1*?[]!", min_size=1, max_size=6))


@pytest.mark.parametrize("others", [0, 64], ids=["few of each length", "many"])
@given(st.lists(PATTERN | st.just("draft"), max_size=12, unique=True), st.sampled_from(["target", "draft"]), TEXT)
@pytest.mark.slow
def test_many_patterns_match_as_each_does_alone(others, patterns, model, name):
    patterns = patterns + [chr(0x100 + at) * length for at in range(others) for length in range(1, 7)]
    tails = [name, *(name[at + 1 :] for at, letter in enumerate(name) if letter == ".")]

    def matches(pattern):
        pattern = pattern.removeprefix(f"{model}:")
        return pattern == model or pattern in name or any(fnmatch.fnmatchcase(tail, pattern) for tail in tails)

    assert Patterns(patterns).matches(model, name) == list(filter(matches, patterns))


def test_a_second_snapshot_cuts_a_fused_weight_as_its_module_now_says():
    model = nn.ModuleDict({"gate_up_proj": holder(weight=normal(32, 8))})
    vars(model.gate_up_proj).update(output_partition_sizes=[16, 16], gather_output=False)
    checker, named = WeightChecker(model), []
    for sizes in ([16, 16], [8, 24]):
        model.gate_up_proj.output_partition_sizes[:] = sizes
        checker.snapshot()
        model.gate_up_proj.weight.data[12] += 1
        named += checker.compare().findings[0].parts
    assert named == ["gate", "up"]
