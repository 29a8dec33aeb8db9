"""A real gRPC server that answers from a script, for faults that a healthy daemon cannot be made to show."""

import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import grpc
from google.protobuf import message_factory

from weighbridge.v1 import agent_pb2, checker_pb2, fleet_pb2, report_pb2, tensorcast_pb2

SERVICES = [
    one for file in (checker_pb2, fleet_pb2, tensorcast_pb2) for one in file.DESCRIPTOR.services_by_name.values()
]
HANG = object()
WAIT_SECONDS = 120


@dataclass
class Refuse:
    code: str
    message: str = "as scripted"


@dataclass
class Seen:
    method: str
    request: object
    metadata: dict
    seconds_left: float


def report(verdict="PASS", engine="policy", **fields):
    wire = report_pb2.Verdict.Value(f"VERDICT_{verdict}") if isinstance(verdict, str) else verdict
    return report_pb2.Report(
        **{"verdict": wire, "engine": engine, "bytes_checked": 2048, "tensors_checked": 2, **fields}
    )


def compared(verdict="PASS", engine="policy", engine_count=1, **fields):
    """The event that ends a compare in a Run."""
    response = checker_pb2.CompareResponse(report=report(verdict, engine, **fields))
    return checker_pb2.RunResponse(engine=engine, engine_count=engine_count, compare=response)


class ScriptedDaemon:
    """`script("Compare", a, b)` answers the first call with a and all later ones with b.

    An answer is a message, Refuse or HANG; for a stream, a list of them. Unscripted calls get an empty message.
    """

    def __init__(self, address="127.0.0.1:0", credentials=None):
        self.seen = []
        self.hanging = threading.Event()
        self.cancelled = threading.Event()
        self._answers = defaultdict(list)
        self._server = grpc.server(ThreadPoolExecutor(8))
        for service in [*SERVICES, *agent_pb2.DESCRIPTOR.services_by_name.values()]:
            handlers = {method.name: self._handler(method) for method in service.methods}
            self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service.full_name, handlers)])
        port = (
            self._server.add_secure_port(address, credentials)
            if credentials
            else self._server.add_insecure_port(address)
        )
        self.address = address.removesuffix(":0") + f":{port}" if address.endswith(":0") else address
        self._server.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()

    def stop(self):
        self._server.stop(None).wait()

    def script(self, method, *answers):
        self._answers[method] = list(answers)

    def requests(self, method):
        return [seen.request for seen in self.seen if seen.method == method]

    def _handler(self, method):
        request_type = message_factory.GetMessageClass(method.input_type)
        response_type = message_factory.GetMessageClass(method.output_type)

        def events(request, context):
            self.seen.append(Seen(method.name, request, dict(context.invocation_metadata()), context.time_remaining()))
            answers = self._answers[method.name] or [response_type()]
            answer = answers.pop(0) if len(answers) > 1 else answers[0]
            for event in answer if isinstance(answer, list) else [answer]:
                if isinstance(event, Refuse):
                    context.abort(grpc.StatusCode[event.code], event.message)
                if event is HANG:
                    context.add_callback(self.cancelled.set)
                    self.hanging.set()
                    self.cancelled.wait(WAIT_SECONDS)
                    context.abort(grpc.StatusCode.CANCELLED, "gave up hanging")
                yield event

        codecs = (request_type.FromString, response_type.SerializeToString)
        if method.client_streaming:
            return grpc.stream_stream_rpc_method_handler(events, *codecs)
        if method.server_streaming:
            return grpc.unary_stream_rpc_method_handler(events, *codecs)
        return grpc.unary_unary_rpc_method_handler(lambda request, context: next(events(request, context)), *codecs)
