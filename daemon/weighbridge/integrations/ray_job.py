"""Gets the settings into Ray's actors, which inherit the job's runtime environment and not the driver's shell."""

import functools
import json
import os
from collections.abc import Mapping
from typing import Any

from weighbridge.integrations.errors import SetupError
from weighbridge.integrations.settings import job_variables, require_daemon


def share_settings(extra: Mapping[str, str]) -> None:
    """Adds them, and `extra`, to the job's environment when the driver starts Ray, also if Ray starts by itself."""
    import ray

    start = ray.init

    @functools.wraps(start)
    def init(*args: Any, runtime_env: Mapping[str, Any] | None = None, **options: Any) -> Any:
        given = dict(runtime_env or {})
        own = dict(given.get("env_vars") or {})
        os.environ.update({name: value for name, value in own.items() if name.startswith("WEIGHBRIDGE")})
        wanted = job_variables() | dict(extra)
        # `ray job submit` refuses a driver that sets a variable of the submission's again.
        submitted = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("runtime_env") or {}
        fixed = submitted.get("env_vars") or {}
        if clashes := [name for name, value in wanted.items() if fixed.get(name, value) != value]:
            if clashes != ["WEIGHBRIDGE_LABELS"]:
                raise SetupError(f"take {clashes[0]} out of the job's runtime environment: Weighbridge sets it itself")
            # The engines keep the submission's labels, so those must find them.
            labels = fixed["WEIGHBRIDGE_LABELS"]
            wanted |= {
                "WEIGHBRIDGE_LABELS": labels,
                "WEIGHBRIDGE_SELECTOR": os.environ.get("WEIGHBRIDGE_SELECTOR", labels),
            }
        os.environ.update(wanted)
        require_daemon()
        given["env_vars"] = own | {name: value for name, value in wanted.items() if name not in fixed}
        return start(*args, runtime_env=given, **options)

    ray.init = init
