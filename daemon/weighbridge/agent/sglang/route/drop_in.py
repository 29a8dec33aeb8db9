"""Answers SGLang's own `POST /weights_checker` with Weighbridge's checker, on one rank."""

import hashlib
import logging
from typing import Any, NamedTuple

from weighbridge.agent import settings
from weighbridge.agent.commands import Refusal
from weighbridge.agent.rank import RankAgent
from weighbridge.agent.sglang.engine import ADAPTER_PREFIX, SGLangEngine
from weighbridge.agent.sglang.parallel import placement
from weighbridge.agent.sglang.route.gather import Answer
from weighbridge.checker.errors import BadInput, CheckerError
from weighbridge.checker.report import TARGET

SNAPSHOT = "weights_checker"
SIDES = {"all": ("target", "draft"), "target": ("target",), "draft": ("draft",)}

_log = logging.getLogger("weighbridge.agent")


class Request(NamedTuple):
    """The route's fields in the latest release. An earlier one has only the first few."""

    action: str
    allow_quant_error: bool = False
    selector: str = "all"
    skip_tensor_list: list[str] | None = None
    names: list[str] | None = None


class DropIn:
    def __init__(self, agent: RankAgent, engine: SGLangEngine, rank: int, size: int) -> None:
        self._checker = agent.checker
        self._commands = agent.commands
        self._engine = engine
        self._world = {"rank": rank, "size": size}
        keep = settings.choice("WEIGHBRIDGE_SNAPSHOT", settings.SNAPSHOT_KEEPS)
        self._values: Any = False if keep == "fingerprints" else keep
        self._snapshot_of: dict[str, str] = {}
        """By side: the latest snapshot that covers it. A snapshot of the draft leaves the target's standing."""

    def read(self, sent: Any) -> Request:
        request = Request(**{name: getattr(sent, name) for name in Request._fields if hasattr(sent, name)})
        if not hasattr(sent, "selector") and not self._engine.release.checks_drafts and self._models("draft"):
            return request._replace(selector="target")
        return request

    def answer(self, request: Request) -> Answer:
        """Never raises, so that every rank has something to say."""
        actions = {
            "snapshot": self._snapshot,
            "reset_tensors": self._reset,
            "compare": self._compare,
            "checksum": self._checksum,
            "raw_checksum": self._raw_checksum,
        }
        try:
            if request.action not in actions:
                raise BadInput(f"the action {request.action!r} is not one of: {', '.join(actions)}")
            if request.selector not in SIDES:
                raise BadInput(f"the selector {request.selector!r} is not one of: {', '.join(SIDES)}")
            self._commands.reach_weights()
            # A pipeline stage need not host the draft. If no rank does, gathering the answers tells.
            if not self._models(request.selector):
                return Answer()
            answer = actions[request.action](request)
            answer.acted = True
            return answer
        except (CheckerError, Refusal) as error:
            return Answer(error=str(error))
        except Exception as error:
            _log.exception("Weighbridge's %s failed", request.action)
            return Answer(error=f"{type(error).__name__}: {error}")

    def _models(self, selector: str) -> list[str]:
        return [name for name in self._engine.models() if _side(name) in SIDES[selector]]

    def _by_snapshot(self, selector: str) -> dict[str, list[str] | None]:
        """The selected models, under the snapshots that cover them. None is all, and so notices one that vanished."""
        groups: dict[str, list[str]] = {}
        for model in self._models(selector):
            if _side(model) not in self._snapshot_of:
                raise BadInput(f'there is no snapshot of the {_side(model)} model; send the action "snapshot" first')
            groups.setdefault(self._snapshot_of[_side(model)], []).append(model)
        return {SNAPSHOT: None} if selector == "all" and list(groups) == [SNAPSHOT] else dict(groups)

    def _snapshot(self, request: Request) -> Answer:
        # As in SGLang, the skip list has no part in a snapshot: a later compare may skip less.
        everything = request.selector == "all"
        name = SNAPSHOT if everything else f"{SNAPSHOT}-{request.selector}"
        self._checker.snapshot(name, values=self._values, models=None if everything else self._models(request.selector))
        before = set(self._snapshot_of.values())
        self._snapshot_of |= dict.fromkeys(SIDES[request.selector], name)
        for superseded in before.intersection(self._checker.snapshots) - set(self._snapshot_of.values()):
            self._checker.drop(superseded)
        return Answer()

    def _reset(self, request: Request) -> Answer:
        if any(_side(model) not in self._snapshot_of for model in self._models(request.selector)):
            # SGLang resets without a snapshot, and jobs that only want the poison count on that.
            self._snapshot(request)
        for name, models in self._by_snapshot(request.selector).items():
            with self._commands.overwriting():
                self._checker.reset_tensors(name, skip=_skip(request), models=models)
        return Answer()

    def _compare(self, request: Request) -> Answer:
        answer = Answer()
        for name, models in self._by_snapshot(request.selector).items():
            was_poisoned = self._checker.poisoned == name
            kept = self._checker.snapshots.get(name)
            # Without values an exact compare stands in: whatever passes it would pass the lenient one.
            lenient = request.allow_quant_error and kept is not None and kept.values is not None
            report = self._checker.compare(
                name, allow_quant_error=lenient, skip=_skip(request), models=models, partial=True
            )
            if request.allow_quant_error and not lenient:
                report.notes.append("allow_quant_error had no values to judge rounding by, so the compare was exact")
            answer.reports[name] = report.to_document()
            if was_poisoned and not self._checker.poisoned and not report.findings:
                # SGLang frees its copy here, and a job may need that memory. The fingerprints serve later compares.
                self._checker.release_values(name)
        return answer

    def _checksum(self, request: Request) -> Answer:
        skip = _skip(request)
        return self._sums(
            {model: self._checker.checksums(model, skip=skip) for model in self._models(request.selector)}
        )

    def _raw_checksum(self, request: Request) -> Answer:
        models = self._models(request.selector)
        if request.names is not None:
            models = [model for model in models if not model.startswith(ADAPTER_PREFIX)]
        return self._sums({model: self._checker.sha256(model, names=request.names) for model in models})

    def _sums(self, by_model: dict[str, dict[str, str]]) -> Answer:
        """In the shape of SGLang's ChecksumInfo, with its rule for the sum over a rank."""
        sums = {
            name if model == TARGET else f"{model}.{name}": value
            for model, values in by_model.items()
            for name, value in values.items()
        }
        overall = hashlib.sha256("".join(name + sums[name] for name in sorted(sums)).encode()).hexdigest()
        parallel, release = placement(), self._engine.release
        place = self._world | {
            "tp_rank": parallel.tp_rank,
            "tp_size": parallel.tp_size,
            "dp_rank": release.dp_rank,
            "dp_size": release.attn_dp_size,
            "pp_rank": parallel.pp_rank,
            "pp_size": parallel.pp_size,
        }
        roles = [place | {"role": model} for model in by_model if not model.startswith(ADAPTER_PREFIX)]
        return Answer(checksums={"checksums": sums, "per_gpu_checksum": overall, "parallelism_info": roles})


def _side(model: str) -> str:
    return "target" if model == TARGET or model.startswith(ADAPTER_PREFIX) else "draft"


def _skip(request: Request) -> tuple[str, ...]:
    return tuple(request.skip_tensor_list or ())
