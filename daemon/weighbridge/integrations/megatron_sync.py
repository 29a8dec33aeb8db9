"""What slime and miles share: a Megatron actor hands each sync to an updater, which converts, quantises and sends."""

import functools
import inspect
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from weighbridge.agent import settings as variables
from weighbridge.checker.errors import BadInput
from weighbridge.checker.lora import factor_of
from weighbridge.checker.verify import Manifest
from weighbridge.checker.verify.reference.config import config_of
from weighbridge.integrations.errors import SetupError
from weighbridge.integrations.frozen import frozen_parts
from weighbridge.integrations.hooking import moved, rebind, require
from weighbridge.integrations.launcher import OTHER_INIT
from weighbridge.integrations.ranks import from_first_rank
from weighbridge.integrations.reference import Stopwatch, finished, must_use_stream, set_scalings
from weighbridge.integrations.settings import Settings
from weighbridge.integrations.verifier import Outcome, Verifier
from weighbridge.trainer.megatron import Relocated, chunks_of, mapped_shards
from weighbridge.trainer.models import ModelRecorder

Tensors = list[tuple[str, torch.Tensor]]


class MegatronSync:
    """Verifies the syncs of one updater. Every trainer rank has one, and the first talks to the daemon."""

    package: ClassVar[str]
    running: ClassVar["MegatronSync | None"] = None
    """The one whose sync is under way. The converter also runs when a checkpoint is saved."""

    @classmethod
    def install(cls, args: Any) -> None:
        Settings.from_environment()
        cls.refuse_unsupported(args)
        if other := variables.text(OTHER_INIT):
            require(*other.rsplit(".", 1))(args)
        actor = require(f"{cls.package}.backends.megatron_utils.actor", "MegatronTrainRayActor")
        if isinstance(vars(actor).get("weight_updater"), property):
            return
        if "self.weight_updater.update_weights(" not in inspect.getsource(require(actor, "update_weights")):
            raise moved("MegatronTrainRayActor.weight_updater")

        # Whichever class of updater the actor picks, it passes through here, while the model is still in memory.
        def adopt(self: Any, updater: Any) -> None:
            vars(self)["weight_updater"] = updater
            cls(self, updater)

        def updater_of(self: Any) -> Any:
            if "weight_updater" not in vars(self):
                raise AttributeError("weight_updater")
            return vars(self)["weight_updater"]

        actor.weight_updater = property(updater_of, adopt)
        converter = f"{cls.package}.backends.megatron_utils.megatron_to_hf"
        quantise = require(converter, "quantize_params", "converted_named_params", "quantization_config")
        convert = require(converter, "convert_to_hf")
        rebind(quantise, _watch_quantiser(quantise), cls.package)
        rebind(convert, _watch_converter(convert), cls.package)

    @classmethod
    def refuse_unsupported(cls, args: Any) -> None:
        """Raises SetupError for a kind of sync that would go unverified."""

    def adapter(self) -> Mapping[str, Any] | None:
        """If the engines get an adapter, its config."""
        return None

    def __init__(self, actor: Any, updater: Any) -> None:
        self.updater, self._args = updater, actor.args
        self._settings, self._config = Settings.from_environment(), config_of(require(actor, "hf_config"))
        self._group_of = require(f"{self.package}.utils.distributed_utils", "get_gloo_group")
        self._verifier: Any = None
        from_first_rank(self._connect, self._group_of())
        whole = self.adapter() is not None
        try:
            self._base = frozen_parts(self._args.hf_checkpoint, self._config, whole=whole, group=self._group_of())
        except BadInput as error:
            raise SetupError(f"Weighbridge cannot read --hf-checkpoint: {error}") from None
        self._backup: Relocated | None = None
        self._required = self._find_shards(actor)
        self._recorder = ModelRecorder()
        self._watch = Stopwatch()
        self._engine_count: int | None = None
        self._metrics: dict[str, float] = {}
        self._quantised: set[str] = set()
        self._converter_ran = False
        self._hook(updater)

    def _connect(self) -> None:
        self._verifier = Verifier(self._settings, self._args.hf_checkpoint)

    def _find_shards(self, actor: Any) -> set[str] | None:
        """The tensors that the ranks must hold between them. None if the stream must serve as the reference."""
        required, obstacle = set(), ""
        try:
            shards = mapped_shards(self.updater.model, self._config)
            if hasattr(self.updater, "weights_getter"):
                self._backup = Relocated(shards.boxes, require(actor.weights_backuper, "_source_getter")())
            required = shards.required
        except BadInput as error:
            obstacle = str(error)
        return None if must_use_stream(obstacle, self._settings, self._group_of()) else required

    def _hook(self, updater: Any) -> None:
        send, pop_metrics = require(updater, "update_weights"), require(updater, "pop_metrics")
        connect = require(updater, "connect_rollout_engines", "rollout_engines")

        def connect_rollout_engines(rollout_engines: Any, *args: Any, **options: Any) -> Any:
            self._engine_count = len(rollout_engines)
            return connect(rollout_engines, *args, **options)

        def pop_all_metrics() -> dict[str, float]:
            own, self._metrics = self._metrics, {}
            return {**pop_metrics(), **own}

        updater.connect_rollout_engines, updater.pop_metrics = connect_rollout_engines, pop_all_metrics
        updater.update_weights = functools.partial(self._sync, send)
        # Megatron Bridge's export, which also yields adapters, goes around the framework's converter.
        if hasattr(updater, "_hf_weight_iterator"):
            chunks = require(updater._hf_weight_iterator, "get_hf_weight_chunks")
            updater._hf_weight_iterator.get_hf_weight_chunks = lambda *a, **k: self._watch_chunks(chunks(*a, **k))

    def _sync(self, send: Callable[[], None]) -> None:
        self._watch, before = Stopwatch(), require(self.updater, "weight_version")
        masters = self._masters()
        self._recorder = ModelRecorder(
            base=self._base, masters=masters if isinstance(masters, Manifest) else None, config=self._config
        )
        self._quantised.clear()
        MegatronSync.running = self
        try:
            send()
        finally:
            MegatronSync.running = None
        if self._engine_count is None:
            raise moved("the call of connect_rollout_engines before a sync")
        if self.updater.weight_version == before or not self._engine_count:
            return  # A delta sync's first call only takes its baseline, and all engines may be down.
        manifest = masters if isinstance(masters, BadInput) else self._manifest(self._recorder)
        outcome = from_first_rank(lambda: self._check(manifest), self._group_of())
        self._metrics = outcome.metrics
        outcome.enforce(self._settings, quiet=self._verifier is None)

    def _check(self, manifest: Manifest | BadInput) -> Outcome:
        outcome: Outcome = self._verifier.check(manifest, str(self.updater.weight_version), self._engine_count)
        outcome.manifest_seconds = self._watch.seconds
        return outcome

    def _masters(self) -> Manifest | BadInput | None:
        if self._required is None:
            return None
        recorder = ModelRecorder(config=self._config)
        with self._watch, recorder.deferring():
            if self._backup:
                recorder.add_boxes(self._backup.boxes_in(self.updater.weights_getter()), self._required)
            else:
                recorder.add_megatron(chunks_of(self.updater.model))
        return self._manifest(recorder)

    def _manifest(self, recorder: ModelRecorder) -> Manifest | BadInput:
        with self._watch:
            manifest = finished(recorder, self._group_of())
        if (adapter := self.adapter()) and isinstance(manifest, Manifest):
            set_scalings(manifest, adapter)
        return manifest

    def _is_mine(self, name: str) -> bool:
        """Colocated, every rank converts every tensor, and one is enough to read it. Experts may be routed to few."""
        routed = getattr(self.updater, "_expert_transfer_plan", None)
        if not hasattr(self.updater, "_ipc_gather_group") or (".experts." in name and routed):
            return True
        return zlib.crc32(name.encode()) % dist.get_world_size() == dist.get_rank()

    def quantised(self, inputs: Tensors, outputs: Tensors) -> None:
        if inputs and self._is_mine(inputs[0][0]):
            with self._watch, self._recorder.deferring():
                self._recorder.add_quantised(inputs, outputs)
        self._quantised.update(name for name, _ in outputs)

    def converted(self, tensors: Tensors) -> None:
        """With masters, only what they lack is read."""
        self._converter_ran = True
        with self._watch:
            self._recorder.add_all(
                (name, tensor)
                for name, tensor in tensors
                if name not in self._quantised and (factor_of(name) or self._is_mine(name))
            )

    def _watch_chunks(self, chunks: Iterable[Tensors]) -> Iterator[Tensors]:
        for chunk in chunks:
            if MegatronSync.running is self and not self._converter_ran:
                self.converted(chunk)
            self._converter_ran = False
            yield chunk
            del chunk  # The framework frees each chunk before it gathers the next.


def _watch_quantiser(quantise: Callable[..., Tensors]) -> Callable[..., Tensors]:
    signature = inspect.signature(quantise)

    @functools.wraps(quantise)
    def watched(*args: Any, **options: Any) -> Tensors:
        given, sync = signature.bind(*args, **options).arguments, MegatronSync.running
        outputs = quantise(*args, **options)
        if sync and given["quantization_config"]:
            sync.quantised(given["converted_named_params"], outputs)
        return outputs

    return watched


def _watch_converter(convert: Callable[..., Tensors]) -> Callable[..., Tensors]:
    @functools.wraps(convert)
    def watched(*args: Any, **options: Any) -> Tensors:
        outputs = convert(*args, **options)
        if sync := MegatronSync.running:
            sync.converted(outputs)
        return outputs

    return watched
