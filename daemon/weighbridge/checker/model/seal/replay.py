"""What was read of a sound module on each side of the step, and the seal of another that is read in the same way."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import torch

from weighbridge.checker.fingerprint.finite import limit_of
from weighbridge.checker.fingerprint.probes import Gather, Probe, gather_for, probe
from weighbridge.checker.fingerprint.recording import Playback, Recording
from weighbridge.checker.fingerprint.tensors import Batch
from weighbridge.checker.formats import numbers
from weighbridge.checker.model.bands import join
from weighbridge.checker.model.family import Family
from weighbridge.checker.model.seal import values
from weighbridge.checker.model.seal.forms import form_of, span_of
from weighbridge.checker.model.seal.held import Held
from weighbridge.checker.model.seal.history import History
from weighbridge.checker.model.seal.inputs import let_go, share_out
from weighbridge.checker.model.seal.readings import Cuts, Share, readings_of
from weighbridge.checker.model.seal.record import Input, InputKey, Inputs, Loads, Seal
from weighbridge.checker.model.weights import LiveWeight, LocalTensor


@dataclass(slots=True)
class Before:
    """How modules of one form are read just before the step."""

    cuts: Cuts
    forms: dict[str, tuple[torch.dtype, torch.Size]]
    recording: Recording
    """It probes each parameter, and then copies those that are `copied`."""
    readings: list[tuple[int, list[Share]]]
    """The place of each, and what it gives."""
    kept: Mapping[str, LocalTensor]
    """The twin's tensors, as a seal keeps them."""
    copied: list[str]
    sampler: values.Sampler | None
    endings: dict[object, "After | None"] = field(default_factory=dict)
    """By the forms that the step leaves. None where they cannot be recorded."""

    @classmethod
    def of(cls, held: Held, weight: LiveWeight, family: Family) -> Self | None:
        cuts, batch, readings = Cuts.of(weight, family), Batch(), []
        for piece, shares in readings_of(0, weight, family):
            if piece.narrow or piece.inner:
                return None
            readings += [(batch.add(one, limit=limit_of(one.tensor.dtype)), shares) for one in piece.pieces()]
        found = values.sampler_of(weight, 0)
        sampled = (found[0], list(weight.held())) if found else None
        let_go(weight)
        kept = {leaf: local._replace(name=leaf) for leaf, local in weight.tensors.items()}
        copied = [leaf for leaf, local in kept.items() if not local.tensor.is_meta]
        forms = {name: (tensor.dtype, tensor.shape) for name, tensor in held.tensors.items()}
        recording = _record(held, batch, sampled, copied)
        return cls(cuts, forms, recording, readings, kept, copied, found[0] if found else None) if recording else None

    def play(self, held: Held, turn: int) -> Playback | None:
        """None if the module holds a NaN or an infinity."""
        return self.recording.play(held.addresses, self.sampler.rows(turn) if self.sampler else None)


class Taken(NamedTuple):
    """One module, just before the step."""

    twin: Before
    read: Playback
    description: Callable[[], LiveWeight]
    """Without its tensors."""

    def probes(self) -> dict[str, Probe]:
        return {name: self.read.probe(at) for at, name in enumerate(self.twin.forms)}

    def inputs(self) -> Inputs:
        found: dict[InputKey, tuple[Input, ...]] = {}
        collected = self.read.collected()
        for place, shares in self.twin.readings:
            share_out(found, shares, collected[place])
        return found

    def sample(self) -> values.Sample | None:
        sampler = self.twin.sampler
        return values.Sample(sampler.shape, self.read.sample(), self.read.largest) if sampler else None

    def weight(self) -> LiveWeight:
        tensors = dict(self.twin.kept)
        for at, leaf in enumerate(self.twin.copied, len(self.twin.forms)):
            dtype, shape, strides = form_of(tensors[leaf].tensor)
            memory = torch.frombuffer(bytearray(self.read.gathered(at)), dtype=dtype)
            tensors[leaf] = tensors[leaf]._replace(tensor=memory.as_strided(shape, strides))
        return replace(self.description(), tensors=tensors)


class After(NamedTuple):
    """What the step made of a twin, and how that is read."""

    seal: Seal
    """The twin's, before its history was weighed, and without its weights and inputs."""
    has_inputs: bool
    recording: Recording
    names: list[str]
    """Those of the parameters, which it probes."""
    probed_alike: list[tuple[int, int, bool]]
    """For each that has the form that it had: its two probes, and whether they were the same."""
    places: dict[str, list[int]]
    """Those of each output's sums."""
    main: slice
    """The sums of the weight's codes."""
    sampler: values.Sampler | None
    agreed: bool

    @classmethod
    def of(cls, held: Held, taken: Taken, seal: Seal, sampled: values.Sampled | None, agreed: bool) -> Self | None:
        batch, earlier = Batch(), list(taken.twin.forms)
        places = {name: output.add(batch, held.tensors[name], 0)[0] for name, output in seal.outputs.items()}
        if (recording := _record(held, batch, sampled, [])) is None:
            return None
        alike = [
            (earlier.index(name), at, probe(tensor).tobytes() == taken.read.gathered(earlier.index(name)))
            for at, (name, tensor) in enumerate(held.tensors.items())
            if taken.twin.forms.get(name) == (tensor.dtype, tensor.shape)
        ]
        bands = [recording.places[place] for place in places.get(seal.weights[0].main_leaf, ())]
        main = slice(bands[0][0], bands[-1][0] + bands[-1][1] * bands[-1][2]) if bands else slice(0)
        bare, sampler = replace(seal, weights=[], inputs={}), sampled[0] if sampled else None
        return cls(bare, bool(seal.inputs), recording, list(held.tensors), alike, places, main, sampler, agreed)

    def play(self, held: Held, turn: int, taken: Taken) -> Playback | None:
        """None unless the step touched the same tensors as in the twin, and did the same to their values.

        Otherwise the sample has served, and is let go.
        """
        sampler, before = self.sampler, taken.read
        rows, rule = (sampler.rows(turn), sampler.rule(before.largest)) if sampler else (None, ())
        read = self.recording.play(held.addresses, rows, before if sampler else None, rule)
        if read is None or (self.main.stop and not any(read.sums[self.main])):
            return None
        for then, now, was_same in self.probed_alike:
            if (before.gathered(then) == read.gathered(now)) != was_same:
                return None
        off, larger, _, misplaced = read.departures
        was_moved = bool(off and sampler and sampler.moved(len(before.values), off, larger, misplaced))
        if sampler and (off if self.agreed else not was_moved):
            return None
        del before.values[:]
        return read

    def seal_of(
        self, taken: Taken, read: Playback, history: History | None, loads: Loads, loads_then: int, runs: int
    ) -> Seal:
        """Of a module for which `play` returned `read`."""
        collected, probes = read.collected(), {name: read.probe(at) for at, name in enumerate(self.names)}
        outputs = {
            name: replace(output, probe=probes[name], sums=join(collected, self.places[name]).copy())
            for name, output in self.seal.outputs.items()
        }
        inputs = taken.inputs() if self.has_inputs else {}
        seal = replace(self.seal, weights=[taken.weight()], inputs=inputs, outputs=outputs)
        seal = replace(seal, loads=loads, loads_then=loads_then, runs=runs)
        return history.continued(seal, [self.agreed]) if history else seal


def _record(held: Held, batch: Batch, sampled: values.Sampled | None, copied: Sequence[str]) -> Recording | None:
    """None unless each read is within just one parameter. That of a copy is not."""
    names, spans = list(held.tensors), [span_of(form_of(tensor)) for tensor in held.tensors.values()]
    probes = list(filter(None, map(gather_for, held.tensors.values())))
    stencil = sampled[0].stencil if sampled else None
    if (recorded := batch.recorded()) is None or len(probes) < len(names) or (sampled and not stencil):
        return None
    jobs = []
    for job in recorded[0]:
        offsets = enumerate(job.address - address for address in held.addresses)
        inside = [(at, job._replace(address=offset)) for at, offset in offsets if 0 <= offset <= spans[at] - job.span]
        if len(inside) != 1:
            return None
        jobs += inside
    copies = [(at, Gather(1, spans[at])) for at in map(names.index, copied)]
    if sampled and stencil:
        sources = tuple((place, names.index(sampled[1][at])) for place, at in stencil.sources)
        stencil = stencil._replace(sources=sources)
    return Recording(jobs, recorded[1], [*enumerate(probes), *copies], stencil, numbers.PLACEHOLDER)
