"""Joins the ranks' answers to one `/weights_checker` request into SGLang's reply."""

import base64
import json
import time
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from weighbridge.agent.sglang.board import Board
from weighbridge.checker.merge import merge_reports
from weighbridge.checker.names import spans
from weighbridge.checker.report import Report, summarise

# Ranks take about as long as each other, so this counts from the end of the replying rank's own work.
TIMEOUT_SECONDS = 300.0
# Most answers come within this wait. After it the scheduler goes on, and looks again at each step.
FIRST_WAIT_SECONDS = 0.2
LOOK_SECONDS = 0.005


@dataclass
class Answer:
    """One rank's part."""

    acted: bool = False
    error: str = ""
    reports: dict[str, bytes] = field(default_factory=dict)
    """Report documents, by snapshot."""
    checksums: dict[str, Any] | None = None

    def encode(self) -> bytes:
        reports = {name: base64.b64encode(document).decode() for name, document in self.reports.items()}
        return zlib.compress(json.dumps(vars(self) | {"reports": reports}).encode())

    @classmethod
    def decode(cls, note: bytes) -> Self:
        fields = json.loads(zlib.decompress(note))
        reports = {name: base64.b64decode(text) for name, text in fields["reports"].items()}
        return cls(**fields | {"reports": reports})


class Gathering:
    """The replying rank's wait for the others."""

    def __init__(self, board: Board, topic: str, request: Any) -> None:
        self.request = request
        self.answers: dict[int, Answer] = {}
        self._board = board
        self._topic = topic
        self._deadline = time.monotonic() + TIMEOUT_SECONDS

    def is_over(self, wait: float = 0.0) -> bool:
        give_way = time.monotonic() + wait
        for rank in range(self._board.size):
            while rank not in self.answers:
                if (note := self._board.read(self._topic, rank)) is not None:
                    self.answers[rank] = Answer.decode(note)
                elif time.monotonic() >= self._deadline:
                    break
                elif time.monotonic() >= give_way:
                    return False
                else:
                    time.sleep(LOOK_SECONDS)
        return True


def outcome(answers: Mapping[int, Answer], size: int, selector: str) -> tuple[bool, str]:
    """Whether all of `size` ranks succeeded, and the reply's message."""
    ranks_by_error: dict[str, list[int]] = {}
    for rank in range(size):
        error = answers[rank].error if rank in answers else f"no answer within {TIMEOUT_SECONDS:g} s"
        if error:
            ranks_by_error.setdefault(error, []).append(rank)
    problems = [f"rank {spans(ranks)}: {error}" for error, ranks in ranks_by_error.items()]
    if not problems and not any(answer.acted for answer in answers.values()):
        problems.append(f"the selector {selector!r} matches no model in this server")
    for name in sorted({name for answer in answers.values() for name in answer.reports}):
        documents = {rank: answer.reports[name] for rank, answer in answers.items() if name in answer.reports}
        report = merge_reports({rank: Report.from_document(document) for rank, document in documents.items()})
        if not report.ok:
            problems.append(summarise(report))
    # SGLang's own checker answers "Success." too, wherever the variable did not reach the server.
    return (False, "Weighbridge: " + "\n".join(problems)) if problems else (True, "Success. Checked by Weighbridge.")
