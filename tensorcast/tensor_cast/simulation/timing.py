"""Step times that are quick to look up: a StepModel, tabulated once and then interpolated."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Final, Protocol

import numpy as np

from tensor_cast import Batch, Requests
from tensor_cast.simulation.schedulers.base import Chunk

if TYPE_CHECKING:
    from tensor_cast.serving.step import StepModel

# Attention is linear in the context but for the ends of windows, which are powers of two.
CONTEXTS: Final = [0.0, *(2.0**power for power in (*range(7, 19), 21, 26))]
PROMPT_COUNTS: Final = [1.0, 1.4, 2.0, 3.0, 6.0, 16.0, 128.0, 4096.0]
SHARES: Final = [0.0, 1 / 16, 1 / 4, 1 / 2, 1.0]
MOST_TABULATED_REQUESTS: Final = 2**16

Table = list[list[float]]


class Timing(Protocol):
    """`share` is the DP ranks' mean number of tokens over this rank's."""

    def decode(self, requests: int, context: float, share: float) -> tuple[float, float, float]:
        """A step's seconds at this mean context, their rise for each token of context, and how far that holds."""

    def prefill(self, chunks: list[Chunk], requests: int, context: float, share: float) -> float:
        """The seconds of a step that prefills these chunks, and decodes `requests` beside them."""


def _axis(top: float, ratio: float, jumps: Iterable[int] = ()) -> list[float]:
    steps = math.ceil(math.log(max(top, 2), ratio))
    nodes = {round(ratio**step) for step in range(steps + 1)} | {math.ceil(ratio**steps)}
    return sorted(map(float, nodes | {side for jump in jumps if 0 < jump <= top for side in (jump, jump + 1)}))


def _locate(nodes: list[float], value: float) -> tuple[int, float]:
    """The node below, and how far the value lies towards the next. Beyond the last, the last slope goes on."""
    low, high = 0, len(nodes) - 1
    while high - low > 1:  # compiled, this is several times as fast as a call to `bisect`
        middle = (low + high) >> 1
        if nodes[middle] <= value:
            low = middle
        else:
            high = middle
    return low, (value - nodes[low]) / (nodes[low + 1] - nodes[low])


def _between(table: Table, row_at: tuple[int, float], column_at: tuple[int, float]) -> float:
    (row, down), (column, across) = row_at, column_at
    upper, lower = table[row], table[row + 1]
    left = upper[column] + down * (lower[column] - upper[column])
    if not across:
        return left
    return left + across * (upper[column + 1] + down * (lower[column + 1] - upper[column + 1]) - left)


def _grid(rows: list[float], columns: list[float]) -> tuple[np.ndarray, np.ndarray]:
    return np.repeat(rows, len(columns)), np.tile(columns, len(rows))


class StepTable:
    """Decode steps are tabulated whole. With prefill, the GPU's time is a sum: all the step's tokens as fresh prompts,
    what each chunk's context adds, and what decoding takes over prefilling as many tokens.
    """

    def __init__(
        self,
        model: StepModel,
        *,
        max_requests: int,
        chunk_tokens: int,
        draft_tokens: int,
        graphed_requests: int,
        graphed_tokens: int,
        uneven_ranks: bool,
        image_seconds: float = 0.0,
    ) -> None:
        self._width, self._image_seconds = 1 + draft_tokens, image_seconds
        max_requests = min(max_requests, MOST_TABULATED_REQUESTS)
        self._counts = counts = _axis(max_requests, 1.3, [graphed_requests])
        self._tokens = tokens = _axis(chunk_tokens + max_requests * self._width, 1.4, [graphed_tokens])
        self._chunks = _axis(chunk_tokens, 2)

        size, number = _grid(tokens, PROMPT_COUNTS)
        number = np.minimum(number, size)
        fresh = [part.reshape(len(tokens), -1) for part in model.parts(Batch([Requests(number, size / number)]))]
        self._gpu: Table = fresh[0].tolist()
        self._launch: Table = fresh[1].tolist()
        self._host: Table = fresh[2].tolist()

        size, context = _grid(self._chunks, CONTEXTS)
        gpu = model.parts(Batch([Requests(1, size, context)])).gpu.reshape(len(self._chunks), -1)
        self._context_gpu: Table = (gpu - gpu[:, :1]).tolist()

        number, context = _grid(counts, CONTEXTS)
        parts = model.parts(Batch(decode=[Requests(number, 1, context)]))
        gpu_over, host_over = (
            np.maximum(own - np.interp(number * self._width, tokens, alike[:, 0]), 0).reshape(len(counts), -1)
            for own, alike in ((parts.gpu, fresh[0]), (parts.host, fresh[2]))
        )
        self._decode = np.stack([model.total(*parts).reshape(len(counts), -1), gpu_over, host_over], axis=1)
        self._rows: dict[int, Table] = {}

        self._prefill_relief: Table = []
        self._decode_relief: Table = []
        if uneven_ranks:
            size, share = _grid(tokens, SHARES)
            gpu = model.parts(Batch([Requests(1, size)]), share).gpu.reshape(len(tokens), -1)
            self._prefill_relief = (gpu[:, -1:] - gpu).tolist()
            number, share = _grid(counts, SHARES)
            seconds = model.seconds(Batch(decode=[Requests(number, 1)]), share).reshape(len(counts), -1)
            self._decode_relief = (seconds[:, -1:] - seconds).tolist()

    def decode(self, requests: int, context: float, share: float) -> tuple[float, float, float]:
        row = self._row(requests)[0]
        low = _locate(CONTEXTS, context)[0]
        start, end = CONTEXTS[low], CONTEXTS[low + 1]
        slope = (row[low + 1] - row[low]) / (end - start)
        seconds = row[low] + slope * (context - start)
        if share < 1:
            seconds -= _between(self._decode_relief, _locate(self._counts, requests), _locate(SHARES, share))
        return seconds, slope, end - context

    def prefill(self, chunks: list[Chunk], requests: int, context: float, share: float) -> float:
        total = squares = 0
        gpu = host = 0.0
        for req, tokens, before in chunks:
            total += tokens
            squares += tokens * tokens
            if before:
                gpu += _between(self._context_gpu, _locate(self._chunks, tokens), _locate(CONTEXTS, before))
            if self._image_seconds:
                gpu += self._image_seconds * tokens / (req.prompt + req.generated - req.cached)
        # So many equal prompts have as much attention to do as these.
        column = _locate(PROMPT_COUNTS, total * total / squares) if len(chunks) > 1 else (0, 0.0)
        if requests:
            own = self._row(requests)
            gpu_over, host_over = own[1], own[2]
            low, part = _locate(CONTEXTS, context)
            gpu += gpu_over[low] + part * (gpu_over[low + 1] - gpu_over[low])
            host += host_over[low]
            total += requests * self._width
        row = _locate(self._tokens, total)
        gpu += _between(self._gpu, row, column)
        host += _between(self._host, row, column)
        if share < 1:
            gpu -= _between(self._prefill_relief, row, _locate(SHARES, share))
        launch = _between(self._launch, row, (column[0], 0.0))
        return math.sqrt(math.sqrt(gpu * gpu * gpu * gpu + launch * launch * launch * launch)) + host  # as `total`

    def _row(self, requests: int) -> Table:
        if (known := self._rows.get(requests)) is not None:
            return known
        low, part = _locate(self._counts, requests)
        below, above = self._decode[low : low + 2]
        row: Table = (below + part * (above - below)).tolist()
        self._rows[requests] = row
        return row
