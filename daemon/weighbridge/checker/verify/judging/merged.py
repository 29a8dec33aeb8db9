"""A PEFT trainer's manifest describes base and adapter, and what merging them gives. An engine serves one of these."""

from collections.abc import Iterator, Mapping

from weighbridge.checker.lora import factor_of
from weighbridge.checker.names import is_adapter
from weighbridge.checker.report import Cause, Finding
from weighbridge.checker.verify.judging.assembly import Assembly
from weighbridge.checker.verify.reference.manifest import Manifest
from weighbridge.checker.verify.surveying.result import Survey


def form_served(manifest: Manifest, surveys: Mapping[int, Survey]) -> int | None:
    """Which merged form the engine is nearest to. None if it is to hold the base and the adapter apart."""
    merges = manifest.merges
    if merges is None or any(survey.adapters for survey in surveys.values()):
        return None
    held, own = Assembly(surveys).held, set(merges.adapter)
    if any(one.name in own for one in held):
        return None
    changed = [one for one in held if one.name in merges.forms[0].catalogue.index]

    def matches(form: int | None) -> int:
        source = manifest if form is None else merges.forms[form]
        return sum(
            source.fingerprint(one.name, one.group.spec.dtype, one.group.spec.shape) == one.total for one in changed
        )

    # An engine with the bare base is told that it lacks the adapter, if that is one that engines can hold apart.
    apart = [None] if any(map(factor_of, own)) else []
    return max([*range(len(merges.forms)), *apart], key=matches)


def applied_twice(manifest: Manifest, surveys: Mapping[int, Survey]) -> list[Finding]:
    if not (manifest.merges and manifest.merges.already):
        return []
    detail = "the engine holds an adapter apart, and the reference's weights have theirs merged in already"
    labels = {one.label for survey in surveys.values() for one in survey.adapters if is_adapter(one.model)}
    return [Finding(label, Cause.ADDED, detail=detail, model=label) for label in sorted(labels)]


class InForm(Mapping[str, Manifest]):
    """Earlier versions, merged as the engine's weights are. They are still read only when they are asked for."""

    def __init__(self, manifests: Mapping[str, Manifest], form: int) -> None:
        self._manifests, self._form = manifests, form

    def __getitem__(self, version: str) -> Manifest:
        return self._manifests[version].merged(self._form)

    def __iter__(self) -> Iterator[str]:
        return iter(self._manifests)

    def __len__(self) -> int:
        return len(self._manifests)
