"""Runs slime's or miles' own training script, with the settings in Ray's actors and the hook in its arguments."""

import argparse
import os
import runpy
import sys
from pathlib import Path

from weighbridge.integrations.errors import SetupError
from weighbridge.integrations.ray_job import share_settings
from weighbridge.integrations.settings import ACTIONS

INIT_FLAG = "--custom-megatron-init-path"
OTHER_INIT = "WEIGHBRIDGE_MEGATRON_INIT"
"""The flag takes one function, so ours calls the user's."""


def launch(module: str) -> None:
    parser = argparse.ArgumentParser(f"python -m {module}", description="Verifies every weight sync of the run.")
    parser.add_argument("--address", metavar="HOST:PORT", help="the daemon (default: WEIGHBRIDGE_ADDRESS)")
    parser.add_argument("--run", metavar="NAME", help="what the manifests are published under")
    parser.add_argument("--on-fail", choices=ACTIONS, help="default: stop")
    parser.add_argument("script", type=Path, help="such as train.py")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own")
    options = parser.parse_args()
    if not options.script.is_file():
        parser.error(f"there is no file {options.script}")
    for name in ("address", "run", "on_fail"):
        if value := getattr(options, name):
            os.environ[f"WEIGHBRIDGE_{name.upper()}"] = value

    theirs = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    theirs.add_argument(INIT_FLAG, dest="init", default="")
    found, arguments = theirs.parse_known_args(options.arguments)
    ours = f"{module}.install"
    share_settings({OTHER_INIT: "" if found.init == ours else found.init})
    sys.argv = [str(options.script), *arguments, INIT_FLAG, ours]
    sys.path.insert(0, str(options.script.resolve().parent))
    try:
        runpy.run_path(str(options.script), run_name="__main__")
    except SetupError as error:
        sys.exit(f"error: {error}")
