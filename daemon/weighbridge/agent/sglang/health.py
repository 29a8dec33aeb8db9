"""Makes SGLang's health routes fail while one of its ranks is in quarantine. It runs in the tokenizer's process."""

import os
import sys
import uuid
from pathlib import Path
from typing import Any

from weighbridge.agent.recovery.flags import SERVER_VARIABLE, folder_of, is_quarantined

ROUTES = ("/health", "/health_generate", "/ready", "/ping")


def name_server() -> None:
    """Before the ranks are started, so that they inherit it."""
    os.environ[SERVER_VARIABLE] = uuid.uuid4().hex


def gate_routes(*_: Any, **__: Any) -> None:
    """An engine that serves no HTTP has not imported the module."""
    server = sys.modules.get("sglang.srt.entrypoints.http_server")
    for route in server.app.routes if server and SERVER_VARIABLE in os.environ else ():
        if getattr(route, "path", None) in ROUTES:
            route.app = _gated(route.app, folder_of(os.environ[SERVER_VARIABLE]))


def _gated(app: Any, folder: Path) -> Any:
    from starlette.responses import PlainTextResponse

    async def gated_app(scope: Any, receive: Any, send: Any) -> None:
        refusal = PlainTextResponse("Quarantined by Weighbridge.\n", 503)
        await (refusal if is_quarantined(folder) else app)(scope, receive, send)

    return gated_app
