"""WeightCheckerService: each method finds its engine, sets the deadline, and hands over to a command."""

import time
from collections.abc import AsyncIterator

from grpc.aio import ServicerContext

from weighbridge.server.commands import history, replicas, run, snapshot, verify
from weighbridge.server.commands.base import Call, Parts
from weighbridge.server.commands.compare import compare
from weighbridge.server.commands.reset import reset_tensors
from weighbridge.server.commands.restore import restore
from weighbridge.server.fleet.engine import Engine
from weighbridge.server.gate import current_caller, require_right_of
from weighbridge.server.guarding import status
from weighbridge.server.guarding.supervisor import Supervisor
from weighbridge.server.watching.watch import Watch
from weighbridge.v1 import checker_pb2 as pb

# Held back from the caller's deadline, to judge, store and send the answer.
_MARGIN_SHARE = 0.25
_MARGIN_SECONDS = 3.0
_LONGEST_SECONDS = 30 * 24 * 3600.0


class WeightCheckerService:
    def __init__(self, parts: Parts, supervisor: Supervisor) -> None:
        self._parts, self._supervisor = parts, supervisor
        self._engine = parts.registry.get

    async def ListEngines(self, request: pb.ListEnginesRequest, context: ServicerContext) -> pb.ListEnginesResponse:
        engines = self._parts.registry.select(request.selector)
        return pb.ListEnginesResponse(engines=[self._with_verdict(engine, engine.to_proto()) for engine in engines])

    async def Snapshot(self, request: pb.SnapshotRequest, context: ServicerContext) -> pb.SnapshotResponse:
        return await snapshot.snapshot(self._parts, self._call(context), self._engine(request.engine), request)

    async def DropSnapshot(self, request: pb.DropSnapshotRequest, context: ServicerContext) -> pb.DropSnapshotResponse:
        return await snapshot.drop_snapshot(self._parts, self._call(context), self._engine(request.engine), request)

    async def ResetTensors(self, request: pb.ResetTensorsRequest, context: ServicerContext) -> pb.ResetTensorsResponse:
        return await reset_tensors(self._parts, self._call(context), self._engine(request.engine), request)

    async def Restore(self, request: pb.RestoreRequest, context: ServicerContext) -> pb.RestoreResponse:
        return await restore(self._parts, self._call(context), self._engine(request.engine), request)

    async def Compare(self, request: pb.CompareRequest, context: ServicerContext) -> pb.CompareResponse:
        return await compare(self._parts, self._call(context), self._engine(request.engine), request)

    async def Verify(self, request: pb.VerifyRequest, context: ServicerContext) -> pb.VerifyResponse:
        return await verify.verify(self._parts, self._call(context), self._engine(request.engine), request)

    async def VerifyReplicas(
        self, request: pb.VerifyReplicasRequest, context: ServicerContext
    ) -> pb.VerifyReplicasResponse:
        engines = replicas.choose(self._parts.registry, request)
        return await replicas.verify_replicas(self._parts, self._call(context), engines, request)

    def Run(self, request: pb.RunRequest, context: ServicerContext) -> AsyncIterator[pb.RunResponse]:
        require_right_of(run.COMMANDS[run.command_of(request)].method)
        return run.run(self._parts, self._call(context), request)

    async def Watch(self, request: pb.WatchRequest, context: ServicerContext) -> AsyncIterator[pb.WatchResponse]:
        async with Watch(self._parts, current_caller().name, self._engine(request.engine), request) as watch:
            await context.send_initial_metadata(())
            while True:
                yield await watch.feed.next()

    async def PublishManifest(
        self, request: pb.PublishManifestRequest, context: ServicerContext
    ) -> pb.PublishManifestResponse:
        return await verify.publish(self._parts, self._call(context), request)

    async def ListHistory(self, request: pb.ListHistoryRequest, context: ServicerContext) -> pb.ListHistoryResponse:
        return await history.list_history(self._parts.store, request)

    async def DescribeEngine(
        self, request: pb.DescribeEngineRequest, context: ServicerContext
    ) -> pb.DescribeEngineResponse:
        engine = self._engine(request.engine)
        response = await snapshot.describe(self._call(context), engine)
        self._with_verdict(engine, response.engine)
        return response

    def _with_verdict(self, engine: Engine, message: pb.Engine) -> pb.Engine:
        known = status.of_engine(self._parts, self._supervisor, engine)
        message.verdict, message.incident_id, message.quarantined = known.verdict, known.incident_id, known.quarantined
        return message

    def _call(self, context: ServicerContext) -> Call:
        caller, now, seconds = current_caller().name, time.monotonic(), context.time_remaining()
        if seconds is None:
            return Call(caller, now + self._parts.default_timeout)
        end, margin = now + min(seconds, _LONGEST_SECONDS), min(_MARGIN_SHARE * seconds, _MARGIN_SECONDS)
        return Call(caller, deadline=end - margin, cutoff=end - margin / 3)
