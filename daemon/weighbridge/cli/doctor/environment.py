"""The doctor's checks of the packages, the variables and the daemon."""

import dataclasses
import difflib
import os
from collections.abc import Iterator
from importlib import metadata

import grpc
from packaging.requirements import Requirement

from tensor_cast.versions import transformers_shortfall
from weighbridge.agent import settings
from weighbridge.agent.doctor import Check
from weighbridge.cli.common import Daemon, count
from weighbridge.client import errors
from weighbridge.client.channel import open_channel
from weighbridge.integrations.errors import SetupError
from weighbridge.integrations.settings import Settings
from weighbridge.v1.agent_pb2_grpc import AgentServiceStub

DAEMON_SECONDS = 5.0
_SUFFIXES = (
    *("ADDRESS", "TOKEN", "TOKEN_FILE", "TLS_CA", "TLS_CERT", "TLS_KEY"),
    *("ENGINE", "ALLOW_RESET", "ALLOW_QUARANTINE", "LABELS", "SKIP", "SCRATCH", "VALUES_DIR", "SNAPSHOT"),
    *("STATE_DIR", "WEBHOOK", "CACHE_DIR", "DEBUG", "RECEIVED", "MAX_PAUSE_MS"),
    *("RUN", "SELECTOR", "ON_FAIL", "ON_INCONCLUSIVE", "REFERENCE", "ATTACH_SECONDS", "ALLOW_UNMAPPED"),
    "MEGATRON_INIT",
)
VARIABLES = ("WEIGHBRIDGE", *(f"WEIGHBRIDGE_{suffix}" for suffix in _SUFFIXES))


def packages() -> Iterator[Check]:
    """An engine installed later, or with --no-deps, may have moved what Weighbridge needs."""
    needs = [need for need in map(Requirement, metadata.requires("weighbridge") or ()) if need.marker is None]
    held = {need.name: _version(need.name) for need in needs}
    unmet = [need for need in needs if not (held[need.name] and need.specifier.contains(held[need.name], True))]
    for need in unmet:
        yield Check("packages", "problem", f"{need.name} is {held[need.name] or 'missing'}", f"Install '{need}'.")
    if not unmet:
        named = ("weighbridge", "torch", "numpy", "numba", "grpcio", "protobuf")
        yield Check("packages", "ok", ", ".join(f"{name} {_version(name)}" for name in named))
    if shortfall := transformers_shortfall():
        yield Check("estimator", "note", shortfall)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return ""


def variables(*, has_engine: bool) -> Iterator[Check]:
    problems = [Check("variables", "problem", mistake) for mistake in settings.mistakes()]
    try:
        Settings.from_environment()
    except SetupError as error:
        problems.append(Check("variables", "problem", str(error)))
    for name in sorted(name for name in os.environ if name.upper().startswith("WEIGHBRIDGE") and name not in VARIABLES):
        if close := difflib.get_close_matches(name.upper(), VARIABLES, n=1, cutoff=0.9):
            problems.append(Check("variables", "problem", f"nothing reads {name}", f"Did you mean {close[0]}?"))
        else:
            yield Check("variables", "note", f"nothing reads {name}")
    if folder := settings.values_dir():
        nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            found = f"WEIGHBRIDGE_VALUES_DIR is {folder}, and {nearest} is no folder that can be written"
            problems.append(Check("variables", "problem", found, "Name one with room for a copy of the weights."))
    yield from problems

    address, route = settings.text("WEIGHBRIDGE_ADDRESS"), settings.text("WEIGHBRIDGE").lower() not in settings.OFF
    if not (address or route):
        mend = "Set WEIGHBRIDGE_ADDRESS to attach it to a daemon, or WEIGHBRIDGE=1 to answer its own checker's route."
        yield Check(
            "variables", "problem" if has_engine else "note", "an engine started here runs without Weighbridge", mend
        )
    elif not problems:
        effects = [f"attaches to {address}"] * bool(address) + ["answers its checker's route with Weighbridge"] * route
        if address and not settings.flag("WEIGHBRIDGE_ALLOW_RESET"):
            effects[0] += ", refusing its resets"
        yield Check("variables", "ok", f"an engine started here {' and '.join(effects)}")
    if (address or route) and _version("ray"):
        found = "Ray is installed, and its actors do not inherit this shell's variables"
        yield Check("variables", "note", found, "Pass them in the env_vars of the job's runtime_env.")


def daemon(options: Daemon, *, has_engine: bool) -> Iterator[Check]:
    if not options.address:
        yield Check("daemon", "note", "no address is set, so none was tried")
        return
    options, engines = dataclasses.replace(options, timeout=options.timeout or DAEMON_SECONDS), []
    try:
        with options.connect() as client:
            engines = client.list_engines()
        yield Check("daemon", "ok", f"{options.address} answers, with {count(len(engines), 'engine')}")
    except errors.PermissionDenied:
        yield Check("daemon", "ok", f"{options.address} answers, and knows the token")
    except errors.WeighbridgeError as error:
        yield Check("daemon", "problem", error.message, _way_to_daemon(error))
        return
    if not _may_attach(options):
        mend = 'An engine needs a token with the right "attach".'
        yield Check("daemon", "problem" if has_engine else "note", "this token may not attach an engine", mend)
    for engine in engines:
        if engine.problem:
            yield Check("daemon", "note", f"{engine.name}: {engine.problem}")
        elif engine.name == settings.text("WEIGHBRIDGE_ENGINE"):
            found = f"an engine named {engine.name} is attached already, and a second of that name would be refused"
            yield Check("daemon", "note", found, "Give each engine its own WEIGHBRIDGE_ENGINE, or leave it unset.")


def _may_attach(options: Daemon) -> bool:
    """The daemon checks the right first, and then turns down a stream that introduces no rank."""
    with open_channel(options.address, **options.credentials()) as channel:
        try:
            list(AgentServiceStub(channel).Attach(iter(()), timeout=options.timeout))
        except grpc.RpcError as error:
            return error.code() is not grpc.StatusCode.PERMISSION_DENIED
    return True


def _way_to_daemon(error: errors.WeighbridgeError) -> str:
    if isinstance(error, errors.Unauthenticated):
        return "Set WEIGHBRIDGE_TOKEN_FILE or WEIGHBRIDGE_TOKEN to a token that the daemon knows."
    if isinstance(error, errors.InvalidArgument):
        return "Correct WEIGHBRIDGE_ADDRESS, or the token or TLS variable that this names."
    return "Start it with `weighbridge serve`, or correct WEIGHBRIDGE_ADDRESS and the TLS variables."
