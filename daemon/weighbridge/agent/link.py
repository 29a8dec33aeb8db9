"""The stream to the daemon. It runs on threads of its own, so nothing here can block the engine."""

import logging
import os
import queue
import random
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from dataclasses import asdict, replace

import grpc

from weighbridge.agent.base import MAX_PATH_LENGTH, Identity
from weighbridge.agent.inbox import Inbox, Queued
from weighbridge.agent.recovery.controls import ACTIONS, Controls
from weighbridge.client.text import bounded
from weighbridge.v1 import agent_pb2, agent_pb2_grpc

HEARTBEAT_SECONDS = 2.0
FIRST_RETRY_SECONDS = 0.1
LAST_RETRY_SECONDS = 2.0
# A daemon that stops reading must not fill the engine's memory. Past this many messages the stream is dropped.
MAX_UNSENT = 1024

_log = logging.getLogger("weighbridge.agent")


class _Stream:
    """The outgoing half of one Attach call."""

    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox
        self._unsent: queue.SimpleQueue[agent_pb2.AttachRequest | None] = queue.SimpleQueue()
        self._ended = False
        self.call: grpc.RpcContext | None = None

    def send(self, message: agent_pb2.AttachRequest) -> None:
        if self._unsent.qsize() >= MAX_UNSENT:
            self.end()
        if not self._ended:
            self._unsent.put(message)

    def reply(self, result: agent_pb2.CommandResult) -> None:
        self.send(agent_pb2.AttachRequest(result=result))

    def finish(self) -> None:
        """Closes the stream after the messages that are waiting."""
        self._unsent.put(None)

    def end(self) -> None:
        self._ended = True
        self.finish()
        if self.call is not None:
            self.call.cancel()

    def messages(self) -> Iterator[agent_pb2.AttachRequest]:
        while True:
            try:
                message = self._unsent.get(timeout=HEARTBEAT_SECONDS)
            except queue.Empty:
                self._inbox.expire()
                message = agent_pb2.AttachRequest()
            if message is None:
                return
            message.clock_ns = time.monotonic_ns()
            yield message


class Link:
    """Dials the daemon, redials for as long as it is open, and fills `inbox`."""

    def __init__(
        self, channel: grpc.Channel, identity: Identity, status: agent_pb2.RankStatus, controls: Controls
    ) -> None:
        self._controls, self._pid = controls, os.getpid()
        self.inbox = Inbox()
        self.connected = threading.Event()
        self.problem = "not dialled yet"
        self.watch: tuple[int, float] | None = None
        """While the daemon wants scrubbing: a number that is new for each watch, and the budget in milliseconds."""
        self._watches = 0
        self._channel = channel
        self._hello = agent_pb2.Hello(
            **asdict(replace(identity, model=bounded(identity.model, MAX_PATH_LENGTH))), status=status
        )
        self._lock = threading.Lock()
        self._stream: _Stream | None = None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_attached, name="weighbridge-link", daemon=True)
        self._thread.start()

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child. It has none of the threads, and may have their locks as they were held."""
        return os.getpid() != self._pid and not self._thread.is_alive()

    def set_status(self, status: agent_pb2.RankStatus) -> None:
        if self.is_inherited:
            return
        with self._lock:
            if status != self._hello.status:
                self._hello.status.CopyFrom(status)
                if stream := self._stream:
                    stream.send(agent_pb2.AttachRequest(status=status))

    def send_event(self, event: agent_pb2.WatchEvent) -> None:
        if stream := self._stream:
            stream.send(agent_pb2.AttachRequest(watch_event=event))

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            if stream := self._stream:
                stream.finish()
        self._thread.join(LAST_RETRY_SECONDS)
        self._channel.close()

    def _keep_attached(self) -> None:
        pause = FIRST_RETRY_SECONDS
        while not self._closed.is_set():
            try:
                self._attach()
                problem = "the daemon ended the stream"
            except grpc.RpcError as error:
                problem = f"{error.code().name}: {error.details()}"
            except Exception as error:
                problem = repr(error)
            if self.connected.is_set():
                pause = FIRST_RETRY_SECONDS
            self.connected.clear()
            if problem != self.problem and not self._closed.is_set():
                _log.warning("Weighbridge is not attached, and keeps trying: %s", problem)
            self.problem = problem
            # Jitter keeps a fleet from redialling a restarted daemon all at once.
            self._closed.wait(pause * random.uniform(0.5, 1.0))
            pause = min(2 * pause, LAST_RETRY_SECONDS)

    def _attach(self) -> None:
        stream = _Stream(self.inbox)
        with self._lock:
            if self._closed.is_set():
                return
            self._identify_process()
            self._hello.quarantine_id = self._controls.flag.id
            stream.send(agent_pb2.AttachRequest(hello=self._hello))
            self._stream = stream
        try:
            stream.call = responses = agent_pb2_grpc.AgentServiceStub(self._channel).Attach(stream.messages())
            for response in responses:
                self._receive(response, stream)
        finally:
            self.inbox.clear()
            self.watch = self._stream = None
            stream.end()

    def _identify_process(self) -> None:
        """Clones restored from one process image must not pass for each other's reconnects."""
        hello, host, pid = self._hello, socket.gethostname(), os.getpid()
        if (hello.host, hello.pid) != (host, pid):
            hello.host, hello.pid, hello.process_id = host, pid, uuid.uuid4().hex

    def _receive(self, response: agent_pb2.AttachResponse, stream: _Stream) -> None:
        match response.WhichOneof("message"):
            case "welcome":
                _log.info("Weighbridge attached rank %d of engine %r", self._hello.rank, self._hello.engine)
                self.problem = ""
                self.connected.set()
            case "command" if response.command.WhichOneof("action") in ACTIONS:
                stream.reply(self._controls.answer(response.command))
            case "command":
                self.inbox.put(Queued(response.command, stream.reply))
            case "renew":
                self.inbox.renew(response.renew.id, response.renew.lease_ns)
            case "cancel":
                self.inbox.cancel(response.cancel.id)
            case "watch" if response.watch.enabled:
                self._watches += self.watch is None
                self.watch = (self._watches, response.watch.budget_ms)
            case "watch":
                self.watch = None
