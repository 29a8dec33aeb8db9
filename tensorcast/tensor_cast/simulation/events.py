"""What happens next. `heapq` would box and compare tuples, which takes a fifth of a compiled simulation's time."""

from __future__ import annotations

from tensor_cast.simulation.req import Req


class Event:
    """A request reaches its next server or, without a request, the steps of server `number` end."""

    def __init__(self, time: float, number: int, req: Req | None) -> None:
        self.time, self.number, self.req = time, number, req

    def precedes(self, other: Event) -> bool:
        """Of events at one moment, arrivals come first, so that the step which starts then can take them all."""
        if self.time != other.time:
            return self.time < other.time
        if (self.req is None) != (other.req is None):
            return other.req is None
        return self.number < other.number


class Events:
    def __init__(self) -> None:
        self.heap: list[Event] = []

    def push(self, event: Event) -> None:
        heap, place = self.heap, len(self.heap)
        heap.append(event)
        while place and event.precedes(parent := heap[(place - 1) >> 1]):
            heap[place] = parent
            place = (place - 1) >> 1
        heap[place] = event

    def pop(self) -> Event:
        heap, place = self.heap, 0
        first, moved = heap[0], heap.pop()
        while (child := 2 * place + 1) < len(heap):
            if child + 1 < len(heap) and heap[child + 1].precedes(heap[child]):
                child += 1
            if not heap[child].precedes(moved):
                break
            heap[place] = heap[child]
            place = child
        if heap:
            heap[place] = moved
        return first
