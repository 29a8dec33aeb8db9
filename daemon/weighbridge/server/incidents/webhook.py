"""Posts each change of an incident to the operator's URL: in order, and at least once."""

import asyncio
import http.client
import json
import logging
import urllib.error
import urllib.request
from contextlib import suppress
from typing import Any

from weighbridge.proto_json import to_dict
from weighbridge.server.errors import Refusal
from weighbridge.server.logs import log_event
from weighbridge.server.store import Store
from weighbridge.v1.fleet_pb2 import Incident, IncidentEvent

_TIMEOUT_SECONDS = 10.0
_FIRST_PAUSE_SECONDS = 0.5
_LAST_PAUSE_SECONDS = 60.0
_BAD_BODY = frozenset({400, 413, 422})
"""The receiver will never take this one, and it must not hold up the rest."""
_LISTED = 10


def notice_of(incident: Incident, event: IncidentEvent) -> bytes:
    """`text` is what chat services show. They read <...> and & as markup, and names come from engines."""
    brief = to_dict(incident)
    del brief["events"], brief["request_ids"], brief["findings"][_LISTED:], brief["resend"][_LISTED:]
    text = f"Weighbridge incident {incident.id} on {incident.engine}: {event.kind.replace('_', ' ')}: {event.detail}"
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return json.dumps({"text": text, "event": to_dict(event), "incident": brief}).encode()


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any, **__: Any) -> None:
        """Only the operator says where incidents go."""


class Webhook:
    def __init__(self, url: str, store: Store) -> None:
        self.backlog = self.failures = 0
        self._url, self._tables = url, store.fleet
        self._opener = urllib.request.build_opener(_NoRedirects)
        self._news = asyncio.Event()

    def wake(self) -> None:
        self._news.set()

    async def run(self) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while True:
            self._news.clear()
            with suppress(Refusal):
                if await self._send_oldest():
                    pause = _FIRST_PAUSE_SECONDS
                    continue
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LAST_PAUSE_SECONDS)

    async def _send_oldest(self) -> bool:
        if (oldest := await self._tables.oldest_notice()) is None:
            self.backlog = 0
            await self._news.wait()
            return True
        notice_id, body, self.backlog = oldest
        status = await asyncio.to_thread(self._post, notice_id, body)
        if status not in range(200, 300):
            self.failures += 1
            # Never the URL, which often holds a secret.
            log_event("the webhook failed", logging.WARNING, answer=status, backlog=self.backlog)
            if status not in _BAD_BODY:
                return False
        await self._tables.drop_notice(notice_id)
        return True

    def _post(self, notice_id: int, body: bytes) -> int | str:
        headers = {"Content-Type": "application/json", "Weighbridge-Delivery": str(notice_id)}
        try:
            with self._opener.open(urllib.request.Request(self._url, body, headers), timeout=_TIMEOUT_SECONDS) as reply:
                return int(reply.status)
        except urllib.error.HTTPError as error:
            error.close()
            return error.code
        except (OSError, http.client.HTTPException) as error:
            return type(getattr(error, "reason", error)).__name__
