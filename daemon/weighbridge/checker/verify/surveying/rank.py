"""One rank's side of a verify: maps every live tensor to slices of the reference's, and fingerprints them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from weighbridge.checker.fingerprint.tensors import as_bits
from weighbridge.checker.gc_pause import collector_paused
from weighbridge.checker.model import engines
from weighbridge.checker.model.copies import Copies
from weighbridge.checker.model.engines.sglang import draft_naming
from weighbridge.checker.model.engines.transformers import renaming_of, spare_layers
from weighbridge.checker.model.scales import scale_faults
from weighbridge.checker.model.seal.derived import fault_of_derived
from weighbridge.checker.model.walk.inventory import Inventory
from weighbridge.checker.model.walk.search import Kind, LiveTensor
from weighbridge.checker.model.weights import Unmappable
from weighbridge.checker.names import Patterns, is_adapter
from weighbridge.checker.pauses import paced
from weighbridge.checker.report import TARGET, Cause, Report
from weighbridge.checker.verify.surveying.adapters import survey_adapters
from weighbridge.checker.verify.surveying.arithmetic import survey_arithmetic
from weighbridge.checker.verify.surveying.arithmetic_rows import Arithmetic
from weighbridge.checker.verify.surveying.builder import SurveyBuilder
from weighbridge.checker.verify.surveying.lookup import NameLookup
from weighbridge.checker.verify.surveying.mapped import notes_for
from weighbridge.checker.verify.surveying.matching.by_value import CheckpointReader
from weighbridge.checker.verify.surveying.measuring import measure
from weighbridge.checker.verify.surveying.plan import SurveyPlan
from weighbridge.checker.verify.surveying.poisoned import note_poison
from weighbridge.checker.verify.surveying.result import Survey
from weighbridge.checker.verify.surveying.visit import Visit

COMPUTED = "computed at run time, and in no checkpoint"
OTHER_MODEL = "it belongs to a model that the reference does not describe"


@collector_paused()
def survey(checker: Any, plan: SurveyPlan) -> Survey:
    """Reads the models of a WeightChecker, and changes nothing. Run it on the engine's thread, between batches."""
    mapped = Unread(checker, plan)
    walk, main = mapped.walk, mapped.main
    with torch.no_grad():
        if plan.measure and plan.catalogue is not None:
            sizes = measure(mapped.builder, mapped.source, plan.catalogue, set(plan.measure))
            return replace(SurveyBuilder().close(), report=Report(list(sizes)))
        result = mapped.read()

    result.report.unchecked += walk.unchecked
    result.report.inconclusive_reasons += walk.gaps
    result.spare_layers, result.skip = spare_layers(walk.models.get(main)), plan.skip
    survey_adapters(result, walk, main)
    note_poison(result, checker.poison_in(walk), among_replicas=plan.catalogue is None)
    return result


class Unread:
    """A survey before its slices are read."""

    def __init__(self, checker: Any, plan: SurveyPlan) -> None:
        self.walk: Inventory = checker.walk()
        self._plan, walk = plan, self.walk
        walk.skip(Patterns(plan.skip))
        buffers = {one.tensor.untyped_storage().data_ptr() for one in walk.entries if one.kind is Kind.BUFFER}
        self.builder, self.source = SurveyBuilder(buffers), CheckpointReader(plan.checkpoint)
        self.main = TARGET if TARGET in walk.models else next(iter(walk.models), TARGET)
        self._width = walk.hints.placement.tp_size * walk.hints.placement.pp_size
        self._taken: set[int] = set()
        self._arithmetic: Arithmetic | None = None
        self._copies = Copies(walk)
        with torch.no_grad():
            self._copies.learn()
            self._described = {model for model, root in walk.models.items() if self._map(model, root)}

    def read(self) -> Survey:
        result = self.builder.close(scan=not self._plan.scanned, meanwhile=self._survey_arithmetic)
        builder, walk = self.builder, self.walk
        for model in walk.models:
            builder.model, entries = model, [entry for entry in walk.entries if entry.model == model]
            for entry in paced(entries):
                if id(entry) not in self._taken:
                    _account_for(builder, entry, self._copies, described=model in self._described)
            for entry, cause, detail in scale_faults(entries, walk):
                builder.find(entry.name, cause, detail)
        result.width, result.arithmetic = self._width, self._arithmetic
        return result

    def _map(self, model: str, root: Any) -> bool:
        """False if the reference does not describe the model."""
        walk, plan, main = self.walk, self._plan, self.main
        lookup = NameLookup(plan.catalogue, renaming_of(root), walk.describer(model).family)
        naming: Callable[[str], str] | None = str
        if is_adapter(model) and model != main:
            naming = None
        elif model != main and plan.catalogue is not None:
            naming = draft_naming(root, walk.models.get(main), lookup.find)
        if naming is None:
            return False
        self.builder.model, lookup.renamed = model, naming
        visit = Visit(self.builder, walk, root, lookup, self.source, scan=not plan.scanned)
        is_usual = model == main and plan.scanned and not plan.measure and isinstance(root, nn.Module)
        visit.run(notes_for(walk, model, plan.catalogue) if is_usual and plan.catalogue else None)
        self._width = max(self._width, visit.width)
        self._taken |= visit.taken
        return True

    def _survey_arithmetic(self) -> None:
        """Its findings go first: a wrong config may be the cause of the others."""
        findings = self.builder.report.findings
        others, findings[:] = findings[:], []
        self._arithmetic, tables = survey_arithmetic(self.builder, self.walk, self._plan, self.main)
        findings += others
        self._taken |= tables


def _account_for(builder: SurveyBuilder, entry: LiveTensor, copies: Copies, described: bool) -> None:
    """A tensor that is no weight of a module that the reference describes."""
    size = entry.tensor.nbytes
    if not size:
        return
    if (rule := entry.derived) and rule.recipe:
        _check_derived(builder, entry, entry.prefix + rule.source)
        return
    if (mirror := engines.MIRRORS.get(entry.attribute)) and (numbers := getattr(entry.module, mirror, None)):
        builder.count(entry.tensor)
        if entry.tensor.tolist() != list(numbers):
            builder.find(entry.name, Cause.CHANGED, f"it should be {list(numbers)}, as {mirror} is")
        return
    if copies.sources(entry):
        builder.count(entry.tensor)
        if fault := copies.fault(entry):
            builder.find(entry.name, *fault[:2], other=fault[2].name)
        return
    if entry.is_table and entry.tensor.dim() and not (as_bits(entry.tensor)[:1].any() or as_bits(entry.tensor).any()):
        builder.find(entry.name, Cause.ZEROED, "this rotary table is all zeros")
    builder.leave_out(entry.name, COMPUTED if described else OTHER_MODEL, size)


def _check_derived(builder: SurveyBuilder, entry: LiveTensor, source: str) -> None:
    try:
        fault, sealed = fault_of_derived(entry, source)
    except Unmappable as reason:
        builder.leave_unmapped(entry.name, f"derived from {source}, but {reason}", entry.tensor.nbytes)
        return
    builder.count(entry.tensor, sealed=sealed)
    if fault:
        builder.find(entry.name, *fault, other=source)
