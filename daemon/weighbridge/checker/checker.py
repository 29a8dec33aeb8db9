"""The checker's front door."""

import contextlib
import os
import types
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import nn

from weighbridge.checker.errors import BadInput, NoSuchSnapshot, WrongState
from weighbridge.checker.fingerprint.tensors import unreadable
from weighbridge.checker.gc_pause import collector_paused
from weighbridge.checker.hints import Hints
from weighbridge.checker.model import engines
from weighbridge.checker.model.copies import Copies
from weighbridge.checker.model.scratch import Observation
from weighbridge.checker.model.walk import inventory
from weighbridge.checker.model.walk.inventory import Inventory
from weighbridge.checker.model.walk.listing import Lister
from weighbridge.checker.model.walk.search import Key, Kind, LiveTensor, Search
from weighbridge.checker.names import Patterns
from weighbridge.checker.pauses import is_sliced, on_engine_thread, paced, pause_point
from weighbridge.checker.report import TARGET, Report, Severity, WeightMismatch
from weighbridge.checker.snapshots import digests, poison, restore, snapshot
from weighbridge.checker.snapshots.compare import Comparison
from weighbridge.checker.snapshots.saved_values import keep
from weighbridge.checker.snapshots.scrub import Scrubber
from weighbridge.checker.snapshots.snapshot import Snapshot

if TYPE_CHECKING:
    from weighbridge.checker.verify import Manifest

DEFAULT = "default"
ACTIONS = ("snapshot", "reset_tensors", "compare", "checksum", "raw_checksum")


@dataclass(frozen=True, slots=True)
class Written:
    """What a reset or a restore wrote."""

    tensors: int
    bytes: int


class WeightChecker:
    """Proves that a model's tensors are what they were, or what a checkpoint says.

    `model` is an nn.Module, a runner that has `.model`, a mapping of names to models (or to any objects that hold
    tensors), or a function that returns one of these. It is read again at each command, as are the `hints`.
    `skip` and `scratch` name tensors to leave out, as substrings or wildcard patterns.

    Commands read the tensors in place, so run them while nothing else writes to the model.
    """

    def __init__(
        self,
        model: Any,
        *,
        skip: Iterable[str] = (),
        scratch: Iterable[str] = (),
        hints: Callable[[], Hints] | Hints | None = None,
        values_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        self._model, self._hints, self._values_dir = model, hints, values_dir
        self._skip, self._scratch = Patterns(skip), Patterns(scratch)
        self._observed: set[Key] = set()
        self._lister = Lister()
        self._snapshots: dict[str, Snapshot] = {}
        self._poisoned: str | None = None
        if isinstance(model, nn.Module | Mapping) or not callable(model):
            self.models()

    @property
    def snapshots(self) -> Mapping[str, Snapshot]:
        return types.MappingProxyType(self._snapshots)

    @property
    def poisoned(self) -> str | None:
        """The snapshot that the weights were reset against, until a compare passes or they are restored."""
        return self._poisoned

    @collector_paused()
    def snapshot(
        self,
        name: str = DEFAULT,
        *,
        values: bool | Literal["memory", "disk"] | None = False,
        skip: Iterable[str] = (),
        models: Collection[str] | None = None,
    ) -> Snapshot:
        """Fingerprints every tensor. `values` also keeps a copy, which `restore` and `allow_quant_error` need."""
        if values not in (False, None, True, "memory", "disk"):
            raise BadInput(f"values must be True, False, 'memory' or 'disk', not {values!r}")
        found = self._clean_walk("take a snapshot", Patterns(skip), models)
        taken = snapshot.take(name, found)
        Copies(found).learn(lambda entry: int(taken.records[entry.key].sums.sum()))
        if values:
            taken.values = "disk" if values == "disk" else "memory"
            taken.copies = keep(found.entries, taken.values, self._values_dir)
        if is_sliced():  # Once the snapshot stands, its command cannot be given up, and so must not pause.
            taken.encoded = taken.to_document()
            pause_point()
        self._snapshots[name] = taken
        return taken

    def reset_tensors(
        self, name: str = DEFAULT, *, skip: Iterable[str] = (), models: Collection[str] | None = None
    ) -> Written:
        """Overwrites with poison, in place, whatever the snapshot holds and a loader should rewrite."""
        records = self._find(name).records
        found = self.walk(skip, models)
        copies = Copies(found)
        salt, sizes = zlib.crc32(repr(found.hints.placement).encode()), []
        for entry in found.entries:
            if entry.key in records and (found.is_loaded(entry) or _follows_a_load(entry, copies, found)):
                earlier, self._poisoned = self._poisoned, name  # Set first, in case this is interrupted.
                if written := poison.write(entry, found, salt):
                    sizes.append(written)
                else:
                    self._poisoned = earlier
        return Written(len(sizes), sum(sizes))

    def restore(self, name: str = DEFAULT, *, models: Collection[str] | None = None) -> Written:
        """Writes the snapshot's exact bytes back, in place."""
        kept = self._find(name, needs_values="restore")
        records = [record for record in kept.records.values() if models is None or record.model in models]
        written, problems = restore.restore(kept, self.walk(), records)
        self.clear_poison()
        if problems:
            more = f" and {len(problems) - 3} more" if len(problems) > 3 else ""
            raise WrongState(f"restored {len(written)} tensors, but not {', '.join(problems[:3])}{more}")
        return Written(len(written), sum(record.bytes for record in written))

    @collector_paused()
    def compare(
        self,
        name: str = DEFAULT,
        *,
        allow_quant_error: bool = False,
        skip: Iterable[str] = (),
        expect_changed: Iterable[str] = (),
        partial: bool = False,
        models: Collection[str] | None = None,
    ) -> Report:
        """Holds the live tensors against a snapshot, which stays.

        `allow_quant_error` accepts quantised weights that differ by rounding. Tensors that match `expect_changed` must
        have changed, and all others must not. `partial` says that this is one rank of several: the report then
        leaves to `merge_reports` what only the other ranks can settle.
        """
        reference = self._find(name, needs_values="allow_quant_error" if allow_quant_error else None)
        patterns, expected = Patterns(skip), Patterns(expect_changed)
        found = self.walk(patterns, models)
        comparison = Comparison(
            reference,
            found,
            skip=patterns,
            models=models,
            expect_changed=expected,
            allow_quant_error=allow_quant_error,
            partial=partial,
            brief=not poison.is_about(),
        )
        report = comparison.report
        if not any(finding.severity is Severity.ERROR for finding in report.findings):
            for pair in comparison.pairs.values():
                if pair.source is None:
                    poison.forget(pair.entry)
            if self._poisoned is not None:
                left = list(_poisoned(found))
                self._poisoned = self._poisoned if left else None
                if skipped := [entry.name for entry in left if models is None or entry.model in models]:
                    report.inconclusive_reasons.append(f"{skipped[0]} was left out, and still holds poison")
        return report

    def verify(
        self,
        path: "str | Path | Manifest",
        *,
        allow_unmapped: bool = False,
        skip: Iterable[str] = (),
        adapters: "Mapping[str, str | Path | Manifest] | None" = None,
    ) -> Report:
        """Holds the live tensors against a checkpoint folder or a manifest file. Changes nothing.

        `adapters` names a PEFT folder or a manifest for LoRA adapters that the reference does not describe.
        """
        from weighbridge.checker.verify import verify_local  # which builds on this module

        return verify_local(self, path, allow_unmapped=allow_unmapped, skip=tuple(Patterns(skip)), adapters=adapters)

    def drop(self, name: str = DEFAULT) -> None:
        """Forgets a snapshot, and frees its values."""
        self.release_values(name)
        del self._snapshots[name]

    def release_values(self, name: str = DEFAULT) -> None:
        """Frees a snapshot's copy of the weights, and keeps its fingerprints."""
        kept = self._find(name)
        if self._poisoned == name and not self.clear_poison():
            raise WrongState(
                f"the weights hold poison from a reset against snapshot {name!r}: reload or restore them first"
            )
        kept.values, kept.copies = None, {}

    def handle(
        self,
        action: str,
        allow_quant_error: bool = False,
        skip_tensor_list: Iterable[str] | None = None,
        names: Iterable[str] | None = None,
    ) -> dict[str, str] | None:
        """The interface of SGLang's checker. A snapshot keeps values, and a compare raises unless it passes."""
        skip = skip_tensor_list or ()
        if action == "snapshot":
            self.snapshot(values=True)
        elif action == "reset_tensors":
            self.reset_tensors(skip=skip)
        elif action == "compare":
            report = self.compare(allow_quant_error=allow_quant_error, skip=skip)
            if not report.ok:
                raise WeightMismatch(report)
        elif action == "checksum":
            return self.checksums(skip=skip)
        elif action == "raw_checksum":
            return self.sha256(names=names)
        else:
            raise BadInput(f"unknown action {action!r}: choose one of {', '.join(ACTIONS)}")
        return None

    def checksums(self, model: str = TARGET, skip: Iterable[str] = (), *, tables: bool = False) -> dict[str, str]:
        """16 hex digits for each weight of one model, the same on every healthy replica with the same layout.

        `tables` adds those that are computed from the config, such as RoPE's.
        """
        found = self._walk_of(model, skip)
        found.entries = [entry for entry in found.entries if _is_weight(entry) or (tables and entry.is_table)]
        return digests.checksums(snapshot.take("checksums", found))

    def sha256(
        self, model: str = TARGET, names: Iterable[str] | None = None, skip: Iterable[str] = ()
    ) -> dict[str, str]:
        """SHA-256 of each weight's bytes, or of those named. Slow, but unlike a fingerprint it resists forgery."""
        found = self._walk_of(model, skip if names is None else ())
        if names is None:
            return {entry.name: digests.sha256(entry.tensor) for entry in found.entries if _is_weight(entry)}
        wanted = [names] if isinstance(names, str) else list(names)
        known = {
            name: entry for (_, name), entry in (found.left_out | found.by_name).items() if not unreadable(entry.tensor)
        }
        if unknown := sorted(set(wanted) - known.keys()):
            raise BadInput(f"the {model} model has no tensor named {', '.join(unknown[:5])}")
        return {name: digests.sha256(known[name].tensor) for name in wanted}

    def warm_up(self, forward: Callable[[], object], passes: int = 2) -> list[str]:
        """Runs `forward`, takes what it writes to for scratch from now on, and returns those tensors' names.

        The second pass finds the workspaces that the first one creates. A parameter is never scratch.
        """
        before = set(self._observed)
        for _ in range(passes):
            with self.warming_up():
                forward()
        return sorted(name for _, name in self._observed - before)

    @contextlib.contextmanager
    def warming_up(self) -> Iterator[None]:
        """As `warm_up`, for forward passes that run inside the block."""
        observation = Observation(self.walk())
        yield
        self._observed |= observation.written(self.walk())
        self.learn_copies()

    def learn_copies(self) -> None:
        """Notes which tensors are copies of weights, while they still are. A snapshot and a verify do so too."""
        with torch.no_grad():
            Copies(self.walk()).learn()

    def scrubber(self) -> Scrubber:
        """A background check against the weights as they are now."""

        def reach() -> tuple[Search, Hints]:
            hints = self.hints()
            return Search(self.models(), hints.scratch, self._runner()), hints

        first = self._clean_walk("begin scrubbing", Patterns(), None)
        Copies(first).learn()
        return Scrubber(self.walk, reach, first)

    def clear_poison(self) -> bool:
        """Looks for what is left of the poison. If there is none, the weights no longer count as poisoned."""
        if self._poisoned is not None and next(_poisoned(self._whole_walk()), None) is None:
            self._poisoned = None
        return self._poisoned is None

    @staticmethod
    def poison_in(found: Inventory) -> list[LiveTensor]:
        """The tensors of a walk, skipped or not, that hold poison from any checker's reset."""
        return list(_poisoned(found))

    def models(self) -> Mapping[str, Any]:
        source = self._source()
        if isinstance(source, nn.Module):
            return {TARGET: source}
        if isinstance(source, Mapping):
            return {str(name): _model_of(model) for name, model in source.items() if model is not None}
        if not isinstance(getattr(source, "model", None), nn.Module):
            raise BadInput(
                f"a {type(source).__name__} is not an nn.Module, a runner whose .model is one, or a mapping of models"
            )
        return {TARGET: source.model, **engines.runner(source)[0]}

    def hints(self) -> Hints:
        if self._hints is None:
            return engines.runner(self._runner())[1]
        return self._hints if isinstance(self._hints, Hints) else on_engine_thread(self._hints)

    def walk(self, skip: Iterable[str] = (), models: Collection[str] | None = None) -> Inventory:
        """The tensors as they are now, less scratch and those skipped."""
        found, patterns = self._whole_walk(), skip if isinstance(skip, Patterns) else Patterns(skip)
        return self._narrow(found, patterns, models)

    def _source(self) -> Any:
        is_function = (
            callable(self._model) and not isinstance(self._model, nn.Module) and not hasattr(self._model, "model")
        )
        return on_engine_thread(self._model) if is_function else self._model

    def _runner(self) -> Any:
        source = self._source()
        runner = source.get(TARGET) if isinstance(source, Mapping) else source
        return None if _model_of(runner) is runner else runner

    def _whole_walk(self) -> Inventory:
        models, hints, engine = self.models(), self.hints(), self._runner()
        return inventory.walk(
            models, hints, scratch=self._scratch, observed=self._observed, engine=engine, lister=self._lister
        )

    def _narrow(self, found: Inventory, skip: Patterns, models: Collection[str] | None) -> Inventory:
        found.only(models)
        found.skip(self._skip)
        found.skip(skip)
        return found

    def _clean_walk(self, purpose: str, skip: Patterns, models: Collection[str] | None) -> Inventory:
        """A reference taken of poison would pass every later compare of the same poison."""
        found = self._whole_walk()
        if entry := next(_poisoned(found), None):
            raise WrongState(
                f"cannot {purpose}: {entry.name} holds poison from a reset; reload or restore the weights first"
            )
        self._poisoned = None
        return self._narrow(found, skip, models)

    def _walk_of(self, model: str, skip: Iterable[str]) -> Inventory:
        """One model alone, so that what it shares with another goes by its own names."""
        models = self.models()
        if model not in models:
            raise BadInput(f"there is no model named {model!r}; there are: {', '.join(models)}")
        found = inventory.walk(
            {model: models[model]}, self.hints(), scratch=self._scratch, observed=self._observed, engine=self._runner()
        )
        if self._narrow(found, Patterns(skip), None).gaps:
            raise WrongState(found.gaps[0])
        return found

    def _find(self, name: str, needs_values: str | None = None) -> Snapshot:
        if name not in self._snapshots:
            others = f"there are: {', '.join(self._snapshots)}" if self._snapshots else "take one first"
            raise NoSuchSnapshot(f"there is no snapshot named {name!r}; {others}")
        if needs_values and self._snapshots[name].values is None:
            raise WrongState(f"{needs_values} needs a snapshot that kept values, and {name!r} has fingerprints only")
        return self._snapshots[name]


def _model_of(holder: Any) -> Any:
    """A runner stands for its model. Any other object stands for itself."""
    is_runner = not isinstance(holder, nn.Module) and isinstance(getattr(holder, "model", None), nn.Module)
    return holder.model if is_runner else holder


def _is_weight(entry: LiveTensor) -> bool:
    if entry.kind in (Kind.PARAMETER, Kind.BUFFER) or entry.in_adapter:
        return True
    return entry.is_reloaded_copy


def _follows_a_load(entry: LiveTensor, copies: Copies, found: Inventory) -> bool:
    """A reload must refresh a copy of the weights too."""
    sources = copies.sources(entry)
    return bool(sources) and not entry.is_marked and all(map(found.is_loaded, sources))


def _poisoned(found: Inventory) -> Iterator[LiveTensor]:
    for entry in paced((*found.entries, *found.left_out.values())) if poison.is_about() else ():
        # Memory that was released may come back with the poison in it.
        if poison.pattern_of(entry) and (unreadable(entry.tensor) or poison.remains(entry)):
            yield entry
