"""Carries a `/weights_checker` request from SGLang's dispatcher to the drop-in, and the joint reply back."""

import logging
import time
from collections import deque
from typing import Any

import msgspec
from sglang.srt.managers import io_struct

from weighbridge.agent.sglang.board import Board
from weighbridge.agent.sglang.release import Release, find
from weighbridge.agent.sglang.route.drop_in import DropIn
from weighbridge.agent.sglang.route.gather import FIRST_WAIT_SECONDS, TIMEOUT_SECONDS, Gathering, outcome

_log = logging.getLogger("weighbridge.agent")


class Route:
    def __init__(self, release: Release, drop_in: DropIn, board: Board) -> None:
        self._release = release
        self._drop_in = drop_in
        self._board = board
        # Every rank gets every request, in the same order, so their counts agree.
        self._count = 0
        # With several tokenizer workers, a request can come while an earlier one still waits for its answers.
        self._gatherings: list[Gathering] = []
        self._posted: deque[tuple[float, str]] = deque()

    def handle(self, request: Any) -> Any:
        """Returns the reply, or None if this rank sends none or `poll` will send it."""
        while self._posted and self._posted[0][0] < time.monotonic() - 2 * TIMEOUT_SECONDS:
            self._board.withdraw(self._posted.popleft()[1])
        self._count += 1
        topic = f"answer{self._count}"
        self._board.post(topic, self._drop_in.answer(self._drop_in.read(request)).encode())
        self._posted.append((time.monotonic(), topic))
        if not self._release.is_io_rank:
            return None
        gathering = Gathering(self._board, topic, request)
        if gathering.is_over(FIRST_WAIT_SECONDS):
            return self._reply(gathering)
        self._gatherings.append(gathering)
        return None

    def poll(self) -> None:
        while self._gatherings and self._gatherings[0].is_over():
            gathering = self._gatherings.pop(0)
            self._release.reply(self._reply(gathering), gathering.request)

    def _reply(self, gathering: Gathering) -> Any:
        try:
            selector = self._drop_in.read(gathering.request).selector
            success, message = outcome(gathering.answers, self._board.size, selector)
            sums = [answer.checksums for _, answer in sorted(gathering.answers.items()) if answer.checksums]
            payload = self._payload(sums) if success and sums else None
        except Exception as error:
            _log.exception("Weighbridge could not join the ranks' answers")
            success, message, payload = False, f"Weighbridge: {type(error).__name__}: {error}", None
        if not success:
            _log.warning("%s", message)
        return io_struct.CheckWeightsReqOutput(success=success, message=message, payload=payload or None)

    def _payload(self, sums: list[dict[str, Any]]) -> Any:
        """The ranks' checksums, in the shape that this release's own checker gives them."""
        if self._release.has_local_control:
            # Each data-parallel group replies for its own ranks, and SGLang joins their lists.
            sums = [entry for entry in sums if entry["parallelism_info"][0]["dp_rank"] == self._release.dp_rank]
        place = getattr(io_struct, "ParallelismInfo", None)
        if "role" not in getattr(place, "__struct_fields__", ()):
            for entry in sums:
                entry["parallelism_info"] = entry["parallelism_info"][0]
                del entry["parallelism_info"]["role"]
        if hasattr(io_struct, "ChecksumInfo"):
            return msgspec.convert(sums, list[io_struct.ChecksumInfo])
        if "per_gpu_checksum" in find("sglang.srt.utils.weight_checker.ChecksumInfo").model_fields:
            return sums if len(sums) > 1 else sums[0]
        # The earliest form speaks for the replying rank alone.
        mine = next(entry for entry in sums if entry["parallelism_info"]["rank"] == self._board.rank)
        return {name: mine[name] for name in ("checksums", "parallelism_info")}
