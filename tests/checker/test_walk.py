import collections
import dataclasses
import functools
import logging
import threading
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tests.checker.engines import Engine, KVPool, rope_table
from tests.checker.helpers import causes, snapshotted, unchecked
from tests.checker.quantisers import holder, normal
from weighbridge.checker import BadInput, Hints, Verdict, WeightChecker
from weighbridge.checker.model.walk import search


@dataclasses.dataclass(slots=True)
class Slotted:
    table: torch.Tensor
    unset: int = dataclasses.field(init=False)


class Helper:
    def __init__(self, table):
        self.table = table

    def method(self):
        pass

    @property
    def expensive(self):
        raise AssertionError("the walk ran a property")

    def __getattr__(self, name):
        raise AssertionError(f"the walk asked for {name}")


def closure_over(table):
    return lambda: table


HOLDERS = {
    "nested containers": lambda table: {"a": [({1: table},)]},
    "deque": lambda table: collections.deque([table]),
    "set": lambda table: {table},
    "named tuple": lambda table: collections.namedtuple("Pair", "left right")(1, table),
    "slots": Slotted,
    "object with properties": Helper,
    "bound method": lambda table: Helper(table).method,
    "partial": lambda table: functools.partial(torch.matmul, other=table),
    "closure": closure_over,
    "unregistered module": lambda table: [holder(weight=table)],
    "keys that print alike": lambda table: {1: torch.ones(2), "1": table},
    "keys that are objects": lambda table: {object(): torch.ones(2), object(): table},
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_a_tensor_is_checked_however_it_is_held(hold):
    model, table = nn.Linear(2, 2), normal(4, 4)
    vars(model)["held"] = hold(table)
    checker = snapshotted(model)
    assert checker.compare().findings == []
    table.zero_()
    assert list(causes(checker.compare()).values()) == ["zeroed"]


def test_a_tensor_hung_on_a_parameter_is_checked():
    model = nn.Linear(2, 2)
    model.weight.quant_state = SimpleNamespace(absmax=normal(4))
    checker = snapshotted(model)
    model.weight.quant_state.absmax[1] += 1
    assert causes(checker.compare()) == {"weight.quant_state.absmax": "changed"}


def test_cycles_are_survived_and_each_tensor_counts_once():
    model = nn.Sequential(nn.Linear(2, 2))
    model[0].parent = model
    model[0].loop = loop = [model, model[0].weight, logging.getLogger(), torch]
    loop.append(SimpleNamespace(model=model, loop=loop, table=torch.ones(3)))
    report = snapshotted(model).compare()
    assert report.ok and report.tensors_checked == 3


def test_a_search_that_is_cut_short_cannot_pass(monkeypatch):
    model = nn.Linear(2, 2)
    model.deep = functools.reduce(lambda inner, _: [inner], range(search.MAX_DEPTH + 1), torch.ones(1))
    report = snapshotted(model).compare()
    assert report.verdict is Verdict.INCONCLUSIVE and "deep" in report.inconclusive_reasons[0]
    assert WeightChecker(model, skip=["deep"]).walk().gaps == []
    model.deep = [[index] for index in range(100)]
    monkeypatch.setattr(search, "MAX_OBJECTS", 50)
    assert snapshotted(model).compare().verdict is Verdict.INCONCLUSIVE


def test_the_walk_does_not_enter_the_engine_and_says_so():
    model = nn.Linear(2, 2)
    runner = SimpleNamespace(model=model, server_args=None, logits=torch.ones(4))
    model.runner, model.scheduler = runner, SimpleNamespace(server_args=None, tp_worker=runner, queue=[torch.ones(2)])
    report = snapshotted(runner).compare()
    assert report.ok and report.tensors_checked == 2
    assert set(unchecked(report)) == {"runner", "scheduler"}


def test_a_bare_runner_gives_its_pools_graphs_and_adapters():
    class CudaGraphRunner:
        pass

    model, pool = nn.Linear(2, 2), SimpleNamespace(buffer=torch.zeros(4, 8))
    model.kv_view = pool.buffer[1]
    adapter = SimpleNamespace(a=normal(2, 2))
    runner = SimpleNamespace(model=model, token_to_kv_pool=pool, decode_cuda_graph_runner=CudaGraphRunner())
    runner.lora_manager = SimpleNamespace(loras={"math": adapter})
    checker = snapshotted(runner)
    pool.buffer.normal_()
    assert checker.compare().ok
    adapter.a[0, 0] += 1
    model.bias.data = model.bias.data.clone()
    report = checker.compare()
    assert causes(report) == {"math.a": "changed", "bias": "storage_moved"}
    assert {finding.severity for finding in report.findings} == {"error"}


def test_weights_do_not_become_scratch_because_a_scratch_owner_points_at_them():
    engine = Engine()
    attention = engine.attention
    backend = KVPool()
    backend.seen = [attention.w_kc, attention.rotary_emb.cos_sin_cache, attention.o_proj.weight, engine.target]
    attention.backend = backend
    engine.scratch = [backend, attention.qkv_proj.weight, attention.kv_b_proj]
    checker = snapshotted(engine.models, hints=engine.hints)
    for tensor in (*backend.seen[:3], attention.qkv_proj.weight, attention.kv_b_proj.weight):
        tensor.data.zero_()
    assert list(causes(checker.compare()).values()) == ["zeroed"] * 5


def test_users_name_their_own_scratch():
    model = nn.Linear(2, 2)
    model.staging = torch.zeros(4)
    checker = snapshotted(model, scratch=["stag*"])
    model.staging += 1
    report = checker.compare()
    assert report.ok and unchecked(report) == {"staging": "scratch: matches 'stag*'"}


class Serving(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("rope", rope_table(4), persistent=False)
        self.register_buffer("cast_rope", rope_table(4), persistent=False)
        self.register_buffer("calls", torch.zeros(()))
        self.workspace, self.constant = torch.ones(2), torch.ones(3)

    def forward(self, x):
        self.workspace.copy_(x)
        self.calls += 1
        self.last_input = x.clone()
        self.cast_rope = self.cast_rope.bfloat16()
        if len(self.rope) < 8:
            self.rope = torch.cat([self.rope, rope_table(8)[4:]])
            self.transposed = self.weight.detach().T.contiguous()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_what_warm_up_writes_to_is_scratch_and_what_it_only_builds_is_not(mode):
    checker = WeightChecker(model := Serving())
    with mode():
        assert checker.warm_up(lambda: model(torch.ones(2))) == ["calls", "last_input", "workspace"]
        checker.snapshot()
        model(torch.randn(2))
        assert checker.compare().ok
        for name in (weights := ("rope", "cast_rope", "constant", "transposed")):
            getattr(model, name).zero_()
    assert causes(checker.compare()) == dict.fromkeys(weights, "zeroed")


def test_a_parameter_is_never_scratch_by_its_behaviour():
    checker = WeightChecker(model := nn.Linear(2, 2))
    assert checker.warm_up(lambda: model.weight.data.add_(1)) == []


def test_tensors_that_the_model_marks_are_not_poisoned_and_are_checked():
    model = nn.BatchNorm1d(4)
    model.weight._skip_weight_check = True
    model._weight_checker_ignored_buffers = ("running_var",)
    checker = snapshotted(model)
    checker.reset_tensors()
    assert model.weight.eq(1).all() and model.running_var.eq(1).all()
    model.weight.data.zero_()
    model.running_var.zero_()
    assert causes(checker.compare(skip=["bias", "running_mean"])) == {"weight": "zeroed", "running_var": "zeroed"}


def test_checking_nothing_is_no_pass():
    for checker in (snapshotted(nn.ReLU()), snapshotted(holder(weight=torch.empty(0))), snapshotted({})):
        assert checker.compare().verdict is Verdict.INCONCLUSIVE
    assert snapshotted(nn.Linear(2, 2)).compare(skip=["*"]).verdict is Verdict.INCONCLUSIVE


class Opaque(torch.Tensor):
    @staticmethod
    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (2, 2))

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        raise NotImplementedError


@pytest.mark.parametrize(
    "make", [lambda: torch.empty(2, device="meta"), Opaque, nn.UninitializedParameter], ids=["meta", "opaque", "lazy"]
)
def test_a_tensor_that_cannot_be_read_makes_the_check_inconclusive_unless_skipped(make):
    model = nn.Linear(2, 2)
    model.other = make()
    checker = snapshotted(model)
    report = checker.compare()
    assert report.verdict is Verdict.INCONCLUSIVE and "other cannot be read" in report.inconclusive_reasons[0]
    assert checker.compare(skip=["other"]).ok
    model.other = nn.Parameter(torch.ones(2))
    assert checker.compare().verdict is Verdict.INCONCLUSIVE


def test_a_weight_whose_memory_was_freed_is_missing():
    checker = snapshotted(model := nn.Linear(2, 2))
    model.weight.untyped_storage().resize_(0)
    assert causes(checker.compare()) == {"weight": "missing"}


WRAPPED = {
    "coo": lambda dense: dense.to_sparse(),
    "csr": lambda dense: dense.to_sparse_csr(),
    "bsc": lambda dense: dense.to_sparse_bsc(2),
    "quantised": lambda dense: torch.quantize_per_tensor(dense, 0.001, 0, torch.qint8),
    "nested": lambda dense: torch.nested.nested_tensor([dense[0, :2], dense[1]]),
    "mkldnn": lambda dense: dense.to_mkldnn(),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("wrap", WRAPPED.values(), ids=WRAPPED)
def test_sparse_and_other_wrapped_tensors_are_checked_by_their_contents(wrap):
    model = nn.Linear(2, 2)
    model.register_buffer("wrapped", wrap(normal(4, 4)))
    checker = snapshotted(model, values=True)
    checker.reset_tensors()
    checker.restore()
    assert checker.compare().findings == [] and checker.compare().ok
    model.wrapped = wrap(normal(4, 4, seed=1))
    assert checker.compare().verdict is Verdict.FAIL


def test_models_are_read_again_at_each_command():
    models = {"target": nn.Linear(2, 2)}
    checker = snapshotted(lambda: models, hints=Hints())
    models["lora:math"] = {"a": torch.ones(2)}
    assert [(one.model, one.cause, one.severity) for one in checker.compare().findings] == [
        ("lora:math", "added", "error")
    ]
    assert checker.compare(skip=["lora"]).ok and checker.compare(models=["target"]).ok


@pytest.mark.parametrize("thing", [None, "model", 3, SimpleNamespace(model=None)])
def test_what_is_no_model_is_refused(thing):
    with pytest.raises(BadInput, match=r"not an nn\.Module"):
        WeightChecker(thing)


def test_no_object_on_a_module_breaks_the_walk():
    class Hostile:
        def __getattribute__(self, name):
            raise RuntimeError("not today")

    model = nn.Linear(2, 2)
    vars(model).update(
        dead=weakref.proxy(nn.ReLU()), lock=threading.Lock(), lazy=iter([1]), error=ValueError(), len=len
    )
    assert snapshotted(model).compare().ok
    vars(model)["hostile"] = Hostile()
    assert "hostile: it cannot be looked into" in snapshotted(model).compare().inconclusive_reasons[0]


def test_a_head_that_comes_apart_from_a_skipped_embedding_is_listed():
    model = holder(embedding=normal(4, 4), other=normal(4))
    model.head = model.embedding
    checker = snapshotted(model)
    model.head = nn.Parameter(normal(4, 4))
    assert set(unchecked(checker.compare(skip=["embedding"]))) == {"embedding", "head"}


@pytest.mark.parametrize("name", ["cos_sin_cache", "freqs_cis", "_cos_cached"])
def test_a_rope_table_that_a_backend_points_at_is_checked_even_as_a_plain_attribute(name):
    setattr(model := nn.Linear(2, 2), name, table := normal(8, 4))
    checker = snapshotted(model, hints=Hints(scratch=[Helper(table)]))
    table.zero_()
    assert causes(checker.compare()) == {name: "zeroed"}


@pytest.mark.parametrize("persistent", [True, False])
def test_a_rotary_buffer_that_is_made_on_first_use_is_no_fault(persistent):
    checker = snapshotted(model := nn.Linear(2, 2))
    model.register_buffer("freqs_cis", torch.polar(torch.ones(4, 2), normal(4, 2).float()), persistent=persistent)
    assert checker.compare().ok
    model.register_buffer("weight_scale", normal(2))
    assert not checker.compare().ok
