"""The KV pool of one attention-DP rank, with its prefix cache. Sizes are in tokens."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Hashable
from typing import TYPE_CHECKING

from tensor_cast.simulation.req import Req

if TYPE_CHECKING:
    from tensor_cast.simulation.running_batch import RunningBatch


class Node:
    """A block of a prompt that requests may share, or the tokens that one request left behind."""

    def __init__(self, key: Hashable, parent: Node | None, tokens: int = 0) -> None:
        self.key, self.parent, self.tokens, self.users = key, parent, tokens, 0
        self.is_end = False  # of a node of the radix tree: a chunk or a match has ended here


class KvCache:
    """`used` counts what requests hold, but for the unfilled ends of the decoding requests' last pages.

    Nodes that no request uses count as free, and are evicted only when somebody looks: the oldest first. A radix tree
    evicts whole runs of blocks, and keeps one copy of each. A table of pages evicts page by page, and may hold two.
    """

    def __init__(
        self, capacity: float, page: int, per_request: float, block_tokens: int, *, is_radix_tree: bool
    ) -> None:
        self.capacity, self.page, self.per_request = capacity, page, per_request
        self.used = 0.0
        self.batches: list[RunningBatch] = []
        self.decoding = 0  # requests in those batches
        self._block_tokens, self._is_radix_tree = block_tokens, is_radix_tree
        self._nodes: dict[Hashable, Node] = {}
        self._idle: OrderedDict[Node, None] = OrderedDict()
        self._idle_tokens = 0

    def paged(self, tokens: float) -> float:
        return float(math.ceil(tokens / self.page) * self.page)

    def slack(self) -> int:
        total = 0
        if self.page > 1:
            for batch in self.batches:
                total += batch.slack()
        return total

    def free(self) -> float:
        return self.capacity - self.used - self.slack()

    def surely_free(self) -> float:
        """However the last pages are filled."""
        return self.capacity - self.used - self.decoding * (self.page - 1)

    def fits(self, tokens: float) -> bool:
        return self.surely_free() >= tokens or self.free() >= tokens

    def match(self, req: Req) -> tuple[int, int]:
        """The tokens of `req` that are cached, and how many free tokens it would take to hold on to them."""
        if not self._nodes:
            return 0, 0
        self._evict()
        # The last token is always computed, since its logits are not cached.
        most = (req.prompt + req.generated - 1) // self.page * self.page
        hit = claimed = 0
        path: list[Node] = []
        for place, key in enumerate(req.blocks):
            start, end = self._span(req, place)
            if start >= most or (node := self._nodes.get(key)) is None:
                break
            path.append(node)
            hit = min(start + node.tokens, end, most)
            claimed += 0 if node.users else node.tokens
            if hit < end:
                break
        else:
            if node := self._nodes.get(req):
                path.append(node)
                own = min(node.tokens, most - hit)
                hit, claimed = hit + own, claimed + own
        if path and self._is_radix_tree:  # to look is to use
            path[-1].is_end = True
            for node in reversed(path):
                if not node.users:
                    self._idle.move_to_end(node)
        return hit, claimed

    def admit(self, req: Req, hit: int) -> None:
        """`hit` comes from `match`."""
        self.used += self.per_request + hit
        req.held, req.computed = float(hit), hit
        if req.preemptions and (own := self._nodes.pop(req, None)):
            del self._idle[own]
            self._idle_tokens -= own.tokens
        if hit:
            self.share(req, found=True)

    def resize(self, req: Req, tokens: float) -> None:
        self.used += tokens - req.held
        req.held = tokens

    def share(self, req: Req, *, found: bool = False) -> None:
        """Moves the computed pages of the request's blocks into nodes, where others find them."""
        computed, nodes = req.computed // self.page * self.page, req.nodes
        first = max(len(nodes) - 1, 0)
        keeps_copies = not (found or self._is_radix_tree)
        for place in range(first, len(req.blocks)):
            key, (start, end) = req.blocks[place], self._span(req, place)
            if start >= computed:
                break
            known = self._nodes.get(key)
            if keeps_copies and known and start + known.tokens > req.shared:
                break
            if place == len(nodes):
                if nodes and not known and nodes[-1].users > 1:  # the tree branches here
                    nodes[-1].is_end = True
                nodes.append(self._use(key, nodes[-1] if nodes else None))
            node, end = nodes[place], min(end, computed)
            added = max(end - start - node.tokens, 0)
            node.tokens += added
            self.used += added - (end - req.shared)
            req.shared = end
        if nodes and req.shared == computed:
            nodes[-1].is_end = True

    def release(self, req: Req, kept: int, *, preempted: bool = False) -> None:
        """Its first `kept` tokens stay in the prefix cache until their room is needed."""
        if self._idle:
            self._evict()
        self.used -= req.held - req.shared + self.per_request
        # Tokens that nobody will ask for again matter only in that they push others out.
        if (preempted or self._nodes) and (own := kept // self.page * self.page - req.shared) > 0:
            if self._is_radix_tree and not preempted and (output := min(own + req.shared - req.prompt, own)) > 0:
                self._rest(self._nodes.setdefault((req, "output"), Node((req, "output"), None, output)))
                own -= output
            if own:
                self._rest(self._nodes.setdefault(req, Node(req, req.nodes[-1] if req.nodes else None, own)))
        for node in reversed(req.nodes):
            node.users -= 1
            if not node.users:
                self.used -= node.tokens
                self._rest(node)
        req.held, req.shared, req.computed = 0.0, 0, 0
        req.nodes.clear()

    def _span(self, req: Req, place: int) -> tuple[int, int]:
        """Where one of its blocks starts and ends. Only whole pages are shared."""
        size, page = self._block_tokens, self.page
        return min(place * size, req.prompt) // page * page, min((place + 1) * size, req.prompt) // page * page

    def _use(self, key: int, parent: Node | None) -> Node:
        if (node := self._nodes.get(key)) is None:
            node = self._nodes[key] = Node(key, parent)
        elif not node.users:
            del self._idle[node]
            self._idle_tokens -= node.tokens
            self.used += node.tokens
        node.users += 1
        return node

    def _rest(self, node: Node) -> None:
        self._idle[node] = None
        self._idle_tokens += node.tokens

    def _evict(self) -> None:
        if self.fits(self._idle_tokens):
            return
        excess = self.paged(self._idle_tokens - self.free())
        rest: Node | None = None  # of the run of blocks that is being evicted
        while rest or (excess > 0 and self._idle):
            node = rest or next(iter(self._idle))
            evicted = node.tokens if self._is_radix_tree else min(node.tokens, int(excess))
            excess -= evicted
            self._idle_tokens -= evicted
            node.tokens -= evicted
            if not node.tokens:
                del self._idle[node], self._nodes[node.key]
            parent = node.parent
            rest = parent if self._is_radix_tree and parent and not parent.is_end and parent in self._idle else None
