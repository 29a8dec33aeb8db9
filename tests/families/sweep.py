"""Loads a tiny checkpoint of each architecture with SGLang's own loader, and records what verify says of it.

Whether SGLang loaded it intact is decided without the checker, so that a FAIL can be told from a false alarm.
"""

import contextlib
import gc
import logging
import multiprocessing
import os
import random
import re
import warnings
from collections import Counter
from dataclasses import dataclass, field
from unittest import mock

import torch
from safetensors.torch import load_file

from tests.support.sglang_process import SITE
from tests.verify.sglang_ranks import places, standing_at
from weighbridge.checker import WeightChecker
from weighbridge.checker.hints import Hints
from weighbridge.checker.model.families import table
from weighbridge.checker.verify import SurveyPlan, judge, judge_replicas, manifest_of_checkpoint, survey
from weighbridge.checker.verify.surveying.visit import UNUSED

TIMEOUT_SECONDS = 300
UNKNOWN_FLIPS = 3
SERVER_ARGS = {"enable_multimodal": True, "mamba_radix_cache_strategy": "extra_buffer"}
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass
class Outcome:
    """One architecture at one tensor-parallel size."""

    refusal: str = ""
    """Why SGLang could not build or load it."""
    engine_class: str = ""
    dropped: list[str] = field(default_factory=list)
    """Checkpoint tensors of which some values reach no rank."""
    unwritten: list[str] = field(default_factory=list)
    """Live parameters of which the loader leaves some values as they were allocated."""
    reports: dict = field(default_factory=dict)
    """Against the "checkpoint", against the "manifest" alone, and among "replicas"."""
    flips: dict[str, str] = field(default_factory=dict)
    """A live parameter -> the verdict against the manifest, with one of its bits flipped."""
    as_unknown: "Outcome | None" = None
    """The same with no row for any family."""

    @property
    def intact(self):
        return not (self.refusal or self.dropped or self.unwritten)

    @property
    def verified(self):
        return bool(self.reports) and all(report.ok for report in self.reports.values())


def import_sglang():
    """With every model file, and the plugin on."""
    import cpu_shims

    os.environ |= {"WEIGHBRIDGE": "1", "HF_HUB_OFFLINE": "1"}
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.use_deterministic_algorithms(True)  # torch.empty then gives NaN, which shows what no loader wrote.
    cpu_shims.allow_every_model(SITE)
    from sglang.srt.models.registry import ModelRegistry
    from sglang.srt.plugins import load_plugins

    load_plugins()
    gc.freeze()  # Or each fork's first collection would copy the whole heap.
    return ModelRegistry


class Engine:
    """The ranks of one engine, side by side in this process."""

    def __init__(self, folder, tp=1, **options):
        from sglang.srt.configs.model_config import ModelConfig

        self.folder, self.places = folder, list(places(tp))
        self._arguments = SERVER_ARGS | {"model_path": str(folder)}
        with standing_at(self.places[0], **self._arguments):
            self._config = ModelConfig(str(folder), dtype="bfloat16", **options)
        self.models = self.load()
        self.checkers = [
            WeightChecker(model, hints=lambda place=place: Hints(place))
            for model, place in zip(self.models, self.places, strict=True)
        ]

    def load(self, tensors=None):
        """New ranks. Given `tensors`, they load those instead of the checkpoint's."""
        from sglang.srt.configs.device_config import DeviceConfig
        from sglang.srt.configs.load_config import LoadConfig
        from sglang.srt.model_loader.loader import DefaultModelLoader

        def instead(config, model):
            return ((name, tensor.clone()) for name, tensor in tensors.items())

        models = []
        for place in self.places:
            loader = DefaultModelLoader(LoadConfig())
            source = instead if tensors else loader._get_all_weights
            with standing_at(place, **self._arguments), mock.patch.object(loader, "_get_all_weights", source):
                models.append(loader.load_model(model_config=self._config, device_config=DeviceConfig("cpu")))
        return models

    def update(self, tensors):
        for model, place in zip(self.models, self.places, strict=True):
            with standing_at(place, **self._arguments):
                model.load_weights([(name, tensor.clone()) for name, tensor in tensors.items()])

    def surveys(self, plan):
        return {rank: survey(checker, plan) for rank, checker in enumerate(self.checkers)}

    def as_replicas(self):
        return self.surveys(SurveyPlan.make(None))

    def verify(self, by_value=False):
        manifest = manifest_of_checkpoint(self.folder)
        return judge(manifest, self.surveys(SurveyPlan.make(manifest, self.folder if by_value else None)))


def _values(models):
    modules = [module for model in models for module in model.modules()]
    held = (
        own
        for module in modules
        for table in (module._parameters, module._buffers, vars(module))
        for own in table.values()
    )
    tensors = {id(own): own for own in held if isinstance(own, torch.Tensor)}.values()
    return torch.cat([tensor.detach().flatten().float() for tensor in tensors if not tensor.is_complex()])


def audit(engine):
    """The checkpoint tensors that the loader drops, and the parameters that it leaves unwritten."""
    stored = load_file(next(engine.folder.rglob("*.safetensors")))
    names = [name for name, tensor in stored.items() if tensor.is_floating_point()]
    # Each tensor is filled with a number of its own, which bfloat16 holds exactly, and then the numbers are counted.
    numbers = {name: (128 + index % 128) * 2.0 ** (8 + index // 128) for index, name in enumerate(names)}
    marked = stored | {name: torch.full_like(stored[name], number) for name, number in numbers.items()}
    models = engine.load(marked)
    live = [pair for model in models for pair in model.named_parameters()]
    unwritten = {name for name, own in live if own.isnan().any() or (len(models) == 1 and _is_filled_up(name, own))}
    again = [own for model in engine.load(marked) for own in model.parameters()]  # Some begin with random values.
    unwritten |= {name for (name, own), other in zip(live, again, strict=True) if not own.equal(other)}
    found, counts = _values(models).nan_to_num().unique_consecutive(return_counts=True)
    arrived = Counter()
    for number, count in zip(found.tolist(), counts.tolist(), strict=True):
        arrived[number] += count

    dropped, influence = [], {}
    for name in (name for name in names if arrived[numbers[name]] < stored[name].numel()):
        # The loader may have computed with it. If so, other values change as many live ones.
        if (kind := _kind(name)) not in influence:
            tensors = stored | {name: stored[name] * -2}
            before, after = (_values(engine.load(own)).nan_to_num() for own in (stored, tensors))
            influence[kind] = (before != after).sum() >= stored[name].numel() / 2 + 0.5
        if not influence[kind]:
            dropped.append(name)
    return dropped, sorted(unwritten)


def _is_filled_up(name, tensor):
    """On a CPU, SGLang makes up for a tensor that is too short with zeros. A vocabulary is padded on purpose."""
    return tensor.any() and not tensor.all() and not re.search("embed|lm_head", name)


def _kind(name):
    return re.sub(r"\d+(?=\.)", "N", name)


def flip(tensor, position, bit=0):
    index = tuple(int(own) for own in torch.unravel_index(torch.tensor(position), tensor.shape or (1,)))
    torch.atleast_1d(tensor.data).view(_BITS[tensor.element_size()])[index] ^= 1 << bit


def _without_padding(model, name):
    rows = getattr(model.get_submodule(name.rpartition(".")[0]), "shard_indices", None)
    return model.get_parameter(name)[: rows.num_org_elements] if rows else model.get_parameter(name)


def flips(engine, most):
    """Flips the lowest bit of one value, on the last rank, in one parameter of each kind in turn."""
    manifest = manifest_of_checkpoint(engine.folder)
    plan, chance = SurveyPlan.make(manifest), random.Random(0)
    healthy, last = engine.surveys(plan), len(engine.models) - 1
    unused = {item.tensor for item in healthy[last].report.unchecked if item.reason == UNUSED}
    held = [(name, _without_padding(engine.models[last], name)) for name, _ in engine.models[last].named_parameters()]
    kinds = {_kind(name): (name, own) for name, own in held if own.numel() and name not in unused}
    verdicts = {}
    for name, tensor in chance.sample(list(kinds.values()), min(most or len(kinds), len(kinds))):
        position = chance.randrange(tensor.numel())
        flip(tensor, position)
        verdicts[name] = str(judge(manifest, healthy | {last: survey(engine.checkers[last], plan)}).verdict)
        flip(tensor, position)
    return verdicts


@contextlib.contextmanager
def rows(families):
    """In place of the table of families."""
    table.family_of.cache_clear()
    with mock.patch.dict(table.FAMILIES, families, clear=True):
        yield
    table.family_of.cache_clear()


def checked(engine, outcome, most_flips, replica=None):
    outcome.reports = {"checkpoint": engine.verify(by_value=True), "manifest": engine.verify()}
    if outcome.intact:
        outcome.flips = flips(engine, most_flips)
    if replica:
        outcome.reports["replicas"] = judge_replicas({"it": engine.as_replicas(), "other": replica.as_replicas()})["it"]
    return outcome


def try_one(folder, sizes, most_flips=None):
    """TP size -> its Outcome. Each engine has the one before it for a replica."""
    import cpu_shims

    if folder.name.startswith(("Dbrx", "Baichuan")):
        cpu_shims.allow_cuda_by_name()
    outcomes, replica = {}, None
    for tp in sizes:
        try:
            engine = Engine(folder, tp)
            outcome = outcomes[tp] = Outcome("", type(engine.models[0]).__name__, *audit(engine))
        except Exception as error:
            outcomes[tp] = Outcome(f"{type(error).__name__}: {error}")
            continue
        checked(engine, outcome, most_flips, replica if outcome.intact else None)
        if outcome.intact:
            replica = engine
            with rows({}):
                outcome.as_unknown = checked(Engine(folder, tp), Outcome(), UNKNOWN_FLIPS)
    return outcomes


def in_a_fork(function, *args):
    """Models leave caches and settings behind in SGLang's globals, and a fork is far cheaper than an import."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(function, args).get(TIMEOUT_SECONDS)


def sweep(folders, sizes=(1, 2), most_flips=None):
    """Architecture -> TP size -> its Outcome. Call it through `call_with_sglang`."""
    import_sglang()
    return {name: in_a_fork(try_one, folder, sizes, most_flips) for name, folder in folders.items()}
