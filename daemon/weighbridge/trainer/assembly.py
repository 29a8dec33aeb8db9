"""Puts a manifest together from what the ranks recorded, the trainer's masters and a base."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from weighbridge.checker.errors import BadInput
from weighbridge.checker.model.families.spellings import spelling
from weighbridge.checker.names import kind_of
from weighbridge.checker.report import Cause
from weighbridge.checker.verify.reference.catalogue import tensor_of
from weighbridge.checker.verify.reference.manifest import TRAINER, Manifest, ManifestEntry, Merges, SenderFault
from weighbridge.trainer.shards import Shards, add_up, on_host

_EXPERT = re.compile(r"(?<=experts\.)(?:\d+\.)?(gate_up|gate|up|down)_proj(?:\.weight)?$")
_CODES_OR_SCALES = re.compile(
    r"(?<=\.)(?:weight_(?:scale(?:_inv|_2)?|global_scale|packed|shape|zero_point|g_idx)|qweight|qzeros|scales|g_idx)$"
)


@dataclass
class Recording:
    """All that one rank has to say."""

    sent: Shards = field(default_factory=dict)
    seen: set[str] = field(default_factory=set)
    """Every name that went by, also those that the masters stand for."""
    inputs: Shards = field(default_factory=dict)
    """What the quantiser was given."""
    codes: dict[str, str] = field(default_factory=dict)
    """For each of those, the name of its codes."""
    faults: dict[str, SenderFault] = field(default_factory=dict)
    scalings: dict[str, float] = field(default_factory=dict)
    merged: list[Shards] = field(default_factory=list)
    adapter: list[str] = field(default_factory=list)
    """With `merged`, as in `Merges`."""
    already_merged: bool = False
    required: set[str] = field(default_factory=set)
    """Tensors that some rank must hold."""
    notes: list[str] = field(default_factory=list)
    problem: str = ""
    """Raising at once would leave the other ranks waiting in the collective."""

    def replace(self, name: str) -> None:
        """A later update brings this name."""
        self.seen.add(name)
        for table in (self.sent, self.inputs, self.codes, self.faults):
            table.pop(name, None)

    def on_host(self) -> "Recording":
        merged = list(map(on_host, self.merged))
        return replace(self, sent=on_host(self.sent), inputs=on_host(self.inputs), merged=merged)


def assemble(
    ranks: list[Recording], *, base: Manifest | None, masters: Manifest | None, config: Mapping[str, Any] | None
) -> Manifest:
    for rank, own in enumerate(ranks):
        if own.problem:
            raise BadInput(f"rank {rank}: {own.problem}" if len(ranks) > 1 else own.problem)
    entries = add_up([own.sent for own in ranks])
    if lacking := set().union(*(own.required for own in ranks)).difference(entry.name for entry in entries):
        raise BadInput(f"no rank holds {min(lacking)}: pass all of a rank's model chunks, on every rank of the trainer")
    sources = [one for one in (masters, base) if one is not None]
    config = next((one.config for one in sources if one.config), {}) if config is None else config
    codes = {name: made for own in ranks for name, made in own.codes.items()}
    faults = {name: fault for own in ranks for name, fault in own.faults.items()}
    notes = [note for own in ranks for note in own.notes] + _unchecked_codes(entries, codes.values())
    inputs = add_up([own.inputs for own in ranks])
    if masters is not None:
        seen = set().union(*(own.seen for own in ranks))
        faults = _against_masters(masters, inputs, seen, notes) | faults
        entries = _not_replaced(entries, set(map(tensor_of, masters.catalogue.names)), spare=codes)
        kept = _not_replaced(map(masters.entry, masters.catalogue.names), codes.keys())
        entries, notes = entries + kept, notes + (masters.notes if masters.source == TRAINER else [])
        faults = {fault.tensor: fault for fault in masters.faults} | faults
    if not entries and masters is None:
        raise BadInput("there are no tensors to make a manifest of")
    if base is not None:
        fresh = {tensor_of(entry.name) for entry in entries} | codes.keys()
        if config.get("tie_word_embeddings") and any(name.endswith("embed_tokens.weight") for name in fresh):
            fresh.add("lm_head.weight")  # Some checkpoints store a tied head, which is as old as their embedding.
        floats = {entry.name for entry in entries if entry.spec.dtype in ("float32", "bfloat16", "float16")}
        entries += _not_replaced(map(base.entry, base.catalogue.names), fresh, requantised=floats | codes.keys())
        faults = {fault.tensor: fault for fault in base.faults if fault.tensor not in fresh} | faults
    manifest = Manifest.of_entries(entries, TRAINER, list(dict.fromkeys(notes)))
    for scalings in (*(one.scalings for one in reversed(sources)), ranks[0].scalings):
        manifest.scalings |= scalings
    manifest.config = config
    manifest.faults = [faults[name] for name in sorted(faults)]
    manifest.merges = _merges(ranks) or (masters.merges if masters and not codes else None)
    return manifest


def _merges(ranks: list[Recording]) -> Merges | None:
    forms = [add_up(form) for form in zip(*(own.merged for own in ranks), strict=False)]
    distinct = {manifest.to_document(): manifest for manifest in map(Manifest.of_entries, forms)}
    adapter = sorted({name for own in ranks for name in own.adapter})
    return Merges(list(distinct.values()), adapter, ranks[0].already_merged) if forms else None


def _unchecked_codes(entries: list[ManifestEntry], checked: Iterable[str]) -> list[str]:
    scaled = {_weight_of(entry.name) for entry in entries if _CODES_OR_SCALES.search(entry.name)}
    if count := len(scaled.difference(map(_weight_of, checked))):
        return [f"{count} quantised weights were recorded without their inputs, so the quantiser was not checked"]
    return []


def _weight_of(name: str) -> str:
    return _CODES_OR_SCALES.sub("weight", name)


def _meaning(name: str) -> str:
    """The same for a tensor in any spelling."""
    return spelling(tensor_of(name))


def _stack_of(name: str) -> tuple[str, bool] | None:
    """What transformers' stack of experts and a checkpoint's single ones have in common, and which of them this is."""
    found = _EXPERT.search(name)
    return found and (name[: found.start()] + ("down" if found[1] == "down" else "up"), not found[0][0].isdigit())


def _not_replaced(
    entries: Iterable[ManifestEntry],
    fresh: Collection[str],
    *,
    requantised: Collection[str] = (),
    spare: Collection[str] = (),
) -> list[ManifestEntry]:
    """The entries for which no `fresh` tensor stands. The old scales of `requantised` weights go too.

    A trainer may hold a language model under other names, and its experts in stacks. Entries of a `spare` weight stay.
    """
    entries = list(entries)
    if all(_weight_of(entry.name) in spare for entry in entries):
        return entries
    renamed = set(map(_meaning, set(fresh).difference(tensor_of(entry.name) for entry in entries)))
    stacks = set(filter(None, map(_stack_of, renamed)))

    def is_replaced(name: str) -> bool:
        weight = _weight_of(name)
        if weight in spare:
            return False
        if name in fresh or weight in requantised:
            return True
        stack = _stack_of(_meaning(weight)) if stacks else None
        return bool(renamed) and (_meaning(name) in renamed or bool(stack and (stack[0], not stack[1]) in stacks))

    return [entry for entry in entries if not is_replaced(tensor_of(entry.name))]


def _against_masters(
    masters: Manifest, inputs: list[ManifestEntry], seen: set[str], notes: list[str]
) -> dict[str, SenderFault]:
    """No engine holds the masters of a quantised weight, so only here can gathering and converting be checked."""
    if not inputs:
        return {}
    faults, names, alone = {}, masters.catalogue.names, 0
    spelt = {} if all(one.name in masters.catalogue.index for one in inputs) else {spelling(n): n for n in names}
    owners: dict[int, str] = {}
    for given in inputs:
        name = given.name if given.name in masters.catalogue.index else spelt.get(spelling(given.name))
        if name is None:
            alone += 1
        elif not _has_values(masters.entry(name), given):
            owners = owners or {int(value): other for other in names for value in masters.entry(other).sums}
            other = owners.get(int(given.sums[0])) if given.sums[0] else None
            detail = f"the quantiser was given {f'the values of {other}' if other else 'other values'}"
            fault = Cause.SWAPPED if other else Cause.CHANGED, f"{detail}: gathering or converting is at fault"
            faults[tensor_of(given.name)] = SenderFault(tensor_of(given.name), *fault)
    if alone:
        notes.append(f"the masters have no tensor of the name of {alone} of the quantiser's inputs")
    kinds = {kind_of(spelling(given.name)) for given in inputs} if spelt else {kind_of(one.name) for one in inputs}
    went_by = set(map(spelling, seen)) if spelt else seen
    for name in set(map(tensor_of, names)):
        own = spelling(name) if spelt else name
        if own not in went_by and kind_of(own) in kinds:
            faults[name] = SenderFault(name, Cause.STALE, "it never reached the quantiser, and its like did")
    return faults


def _has_values(master: ManifestEntry, given: ManifestEntry) -> bool:
    if master.spec.shape != given.spec.shape:
        return False
    own = dict(zip(master.spec.dtypes, master.sums.tolist(), strict=True))
    shared = [
        (dtype, value) for dtype, value in zip(given.spec.dtypes, given.sums.tolist(), strict=True) if dtype in own
    ]
    return bool(shared) and own[shared[0][0]] == shared[0][1]
