"""Turns request messages into the estimator library's own types."""

import functools
from collections.abc import Callable, Collection
from typing import Any

from tensor_cast import Layout, ModelSource, load_trace
from tensor_cast.calibration import Calibration
from tensor_cast.device import DeviceProfile, get_device, parse_device
from tensor_cast.errors import BadInput
from tensor_cast.serving import EngineOptions, Pools, Request, Speculation, Workload
from tensor_cast.traffic import Traffic, read_traffic
from weighbridge.client.errors import WeighbridgeError
from weighbridge.server.estimator.status import any_error_typed
from weighbridge.v1 import tensorcast_pb2 as pb

FindModel = Callable[[str], ModelSource]

_PARSED_UPLOADS_KEPT = 32
_CHECKED_SETTINGS_KEPT = 512


def given(message: Any, *, only: Collection[str] | None = None) -> dict[str, Any]:
    """The fields that are set. The library's defaults stand for the rest, so that they are written down once."""
    return {field.name: value for field, value in message.ListFields() if only is None or field.name in only}


def words(message: Any, *names: str) -> dict[str, Any]:
    """Those of the named fields that are set, where each holds a word or several, in any letter case."""
    return {
        name: value.lower() if isinstance(value, str) else [word.lower() for word in value]
        for name, value in given(message, only=names).items()
    }


class Inputs:
    """The models, devices and calibration of one call. Each model is looked up once."""

    def __init__(self, uploads: pb.Uploads, find_model: FindModel, *, may_trace: bool) -> None:
        self.may_trace = may_trace
        self._uploads = uploads
        self._find_model = find_model
        self._models: dict[str, ModelSource] = {}
        self._traffic: dict[str, Traffic] = {}
        self._traced: dict[str, WeighbridgeError | None] = {}

    def for_case(self, case: pb.EstimateRequest) -> "Inputs":
        """The inputs of one case of many, with its model traced. A model that fails is tried only once."""
        if case.uploads.ByteSize():
            return Inputs(case.uploads, self._find_model, may_trace=self.may_trace)
        if case.model not in self._traced:
            try:
                with any_error_typed():
                    load_trace(self.language_model(case.model), build=self.may_trace)
                self._traced[case.model] = None
            except WeighbridgeError as error:
                self._traced[case.model] = error
        if failure := self._traced[case.model]:
            raise failure.with_traceback(None)
        return self

    def model(self, name: str) -> ModelSource:
        if not name:
            raise BadInput("model is missing; give a hub id, a folder or a config.json", field="model")
        if name not in self._models:
            upload = self._uploads.models.get(name)
            found = self._find_model(name) if upload is None else _model(name, tuple(sorted(upload.files.items())))
            self._models[name] = found
        return self._models[name]

    def device(self, name: str) -> DeviceProfile:
        if not name:
            raise BadInput("device is missing; give one such as h200_sxm", field="device")
        if name in self._uploads.devices:
            return _device(name, self._uploads.devices[name])
        return get_device(name, allow_files=False)

    def device_name(self, name: str) -> str:
        """The name that finds the same device in another request with these uploads."""
        return name if name in self._uploads.devices else self.device(name).name

    def traffic(self, name: str) -> Traffic:

        if name not in self._traffic:
            if name not in self._uploads.traffic:
                raise BadInput(f"traffic {name[:200]!r} is not among the request's uploads", field="traffic")
            try:
                self._traffic[name] = read_traffic(self._uploads.traffic[name])
            except BadInput as error:
                raise BadInput(f"{name}: {error}", field="traffic") from None
        return self._traffic[name]

    @functools.cached_property
    def calibration(self) -> Calibration | None:
        return _calibration(self._uploads.calibration) if self._uploads.calibration else None

    def request(self, message: pb.EstimateRequest) -> Request:
        # The model comes last: it alone may take a download, and a slip elsewhere should not wait for that.
        layout = _checked(Layout, **given(message.layout))
        return Request(
            device=self.device(message.device),
            layout=layout,
            pools=_pools(message.pools, layout) if message.HasField("pools") else None,
            **words(message, "engine", "quant", "kv_dtype", "quant_scope", "router"),
            **given(message, only=("engine_version", "replicas")),
            workload=self.workload(message.workload),
            **self.settings(message),
            model=self.language_model(message.model),
        )

    def workload(self, message: pb.Workload, **others: Any) -> Workload:
        fields = given(message) | words(message, "arrivals")
        if message.traffic:
            fields["traffic"] = self.traffic(message.traffic)
        return Workload.of(**fields | others)

    def settings(self, message: pb.EstimateRequest | pb.PlanRequest | pb.RolloutRequest) -> dict[str, Any]:
        speculation = given(message.speculation) | words(message.speculation, "method")
        return {
            "options": _checked(
                EngineOptions, **given(message.options) | words(message.options, "deepep_mode", "moe_kernels")
            ),
            "speculation": Speculation(**speculation) if message.HasField("speculation") else None,
            "calibration": self.calibration,
        }

    def language_model(self, name: str) -> ModelSource:
        source = self.model(name)
        if source.is_diffusion:
            way = "estimate it with --height and --width, or with the EstimateDiffusion RPC"
            raise BadInput(f"{name} is a diffusion pipeline, which has no tokens to serve; {way}", field="model")
        return source


def _pools(message: pb.Pools, decode: Layout) -> Pools:
    fields = given(message)
    fields["prefill"] = Layout(**given(message.prefill)) if message.HasField("prefill") else decode
    return Pools(**fields)


@functools.lru_cache(_CHECKED_SETTINGS_KEPT)
def _checked(kind: Any, **fields: Any) -> Any:
    """Most requests repeat these settings, and checking them takes a tenth of a warm estimate's time."""
    return kind(**fields)


# The library's own caches go by identity, so the same upload has to give the same object.
@functools.lru_cache(_PARSED_UPLOADS_KEPT)
def _model(name: str, files: tuple[tuple[str, str], ...]) -> ModelSource:
    return ModelSource.from_files(dict(files), name=name)


@functools.lru_cache(_PARSED_UPLOADS_KEPT)
def _device(name: str, text: str) -> DeviceProfile:
    try:
        return parse_device(text, default_name=name)
    except ValueError as error:
        raise BadInput(f"device file {name}: {error}", field="device") from None


@functools.lru_cache(_PARSED_UPLOADS_KEPT)
def _calibration(document: str) -> Calibration:
    return Calibration.from_document(document)
