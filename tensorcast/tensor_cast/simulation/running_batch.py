"""The requests that decode together."""

from __future__ import annotations

import math

from tensor_cast.simulation.kv_cache import KvCache
from tensor_cast.simulation.req import Req


class RunningBatch:
    """It keeps sums, so that any number of steps costs as little as one."""

    def __init__(self, cache: KvCache, rate: float) -> None:
        self._cache, self.number = cache, len(cache.batches)
        self.rate = rate  # tokens that a request gains in a step, on average
        self.size = self.step = 0
        self.context = 0.0  # tokens of all its requests
        self.members: list[Req] = []  # the one that ends first is last; of equals, the one that joined first
        self._tickets = self._last_steps = 0
        self._offsets = [0] * cache.page  # requests by where in a page they stood at step 0
        self._slack = self._slack_step = 0  # brought up to date only when somebody looks
        cache.batches.append(self)

    def join(self, req: Req) -> None:
        cache, members = self._cache, self.members
        cache.resize(req, req.prompt + req.generated - 1)
        req.microbatch, req.joined, req.ticket = self.number, self.step, self._tickets
        req.last = last = self.step + math.ceil((req.output - req.generated) * req.pace)
        low, high = 0, self.size
        while low < high:  # `bisect` would call back into Python for each key
            middle = (low + high) >> 1
            if members[middle].last > last:
                low = middle + 1
            else:
                high = middle
        members.insert(low, req)
        self._tickets += 1
        self.size += 1
        cache.decoding += 1
        self.context += req.held
        self._last_steps += last
        self._count_offset(req, 1)

    def advance(self, steps: int) -> None:
        grown = self.size * self.rate * steps
        self.step += steps
        self.context += grown
        self._cache.used += grown

    def pop_finished(self) -> Req:
        return self._leave(self.members.pop())

    def remove(self, req: Req) -> Req:
        self.members.remove(req)
        req.generated = self.generated(req)
        return self._leave(req)

    def newest(self) -> Req:
        found = self.members[0]
        for req in self.members:
            if req.ticket > found.ticket:
                found = req
        return found

    def generated(self, req: Req) -> int:
        return min(req.generated + int(self.rate * (self.step - req.joined)), req.output - 1)

    def tokens_left(self) -> float:
        return (self._last_steps - self.size * self.step) * self.rate

    def slack(self) -> int:
        """The unfilled ends of the requests' last pages."""
        while (self.step - self._slack_step) % self._cache.page:
            self._slack += self._slack_gain(self._slack_step)
            self._slack_step += 1
        return self._slack

    def can_advance(self) -> bool:
        cache, growth = self._cache, self.size * self.rate
        return cache.surely_free() >= growth or cache.free() >= growth + self._slack_gain(self.step)

    def _slack_gain(self, step: int) -> int:
        """A step fills one place of each last page, and those that are full take a new one."""
        page = self._cache.page
        return self._offsets[-step % page] * page - self.size if page > 1 else 0

    def _count_offset(self, req: Req, change: int) -> None:
        if (page := self._cache.page) > 1:
            offset = int(req.held - req.joined) % page
            self._slack += change * (-(offset + self._slack_step) % page)
            self._offsets[offset] += change

    def _leave(self, req: Req) -> Req:
        cache = self._cache
        self._count_offset(req, -1)
        req.held += self.rate * (self.step - req.joined)
        self.size -= 1
        cache.decoding -= 1
        self.context -= req.held
        self._last_steps -= req.last
        req.computed = int(req.held)
        # Its last page is whole until it is released.
        cache.resize(req, cache.paged(req.held))
        return req
