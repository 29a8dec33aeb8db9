"""What the demo shows. Each step runs the real command, and the demo fails if one gives the wrong verdict."""

import shutil
import tempfile
import textwrap
from contextlib import ExitStack
from pathlib import Path

from tensor_cast.versions import transformers_shortfall
from weighbridge.cli.common import CliError, Status, line, progress, say
from weighbridge.cli.demo import control, models
from weighbridge.cli.demo.stage import PYTHON, Stage
from weighbridge.cli.signals import Signals

ENGINE = "policy"
FORGOTTEN = "model.layers.7.self_attn.k_proj.weight"
CORRUPTED = "model.layers.3.mlp.down_proj.weight"
LARGE_MODEL = "Qwen/Qwen3-235B-A22B"
QUESTION = "What is the capital of France?"
WIDTH = 78
_CONTROL = (PYTHON, "control.py")
_ESTIMATE = ("estimate", LARGE_MODEL, "--device", "h200_sxm", "--tp", "8")
_WORKLOAD = ("--isl", "2048", "--osl", "512", "--concurrency", "32")


def run_tour(offline: bool) -> None:
    with Signals() as signals, ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="weighbridge-demo-")))
        with signals.interruptible():
            _tour(Stage(folder, cleanup, signals), offline)
    _heading("Every step gave the right verdict")
    _tell("The demo's daemon, engine and files are gone. To check a server of your own:")
    say()
    line(("$ weighbridge serve &", "cyan"))
    line(("$ WEIGHBRIDGE_ADDRESS=127.0.0.1:7420 WEIGHBRIDGE_ENGINE=policy \\", "cyan"))
    line(("    python -m sglang.launch_server --model-path MODEL &", "cyan"))
    line(("$ weighbridge verify policy --checkpoint MODEL", "cyan"))


def _tour(stage: Stage, offline: bool) -> None:
    _heading("1/5  A daemon, and an engine that dials it")
    trained = _fetch_model(stage, offline)
    shutil.copy(control.__file__, stage.folder)
    daemon = stage.start("daemon", "weighbridge.cli", "serve", "--listen", "127.0.0.1:0", "--state-dir", "state")
    stage.environment["WEIGHBRIDGE_ADDRESS"] = stage.wait_for("daemon", daemon, "listening on ")
    engine = stage.start(
        "engine", "weighbridge.cli.demo.engine", ENGINE, models.SMALL_MODEL if trained else "a random Llama"
    )
    # The daemon traces the large model meanwhile, so that the last step need not wait for it.
    tracing = stage.start("tracing", "weighbridge.cli", *_ESTIMATE, *_WORKLOAD)
    stage.wait_for("engine", engine, "ready")
    stage.run("weighbridge", "engines")

    _heading("2/5  A good reload passes")
    _tell("`check` poisons every weight, runs your reload command, and compares.")
    stage.run("weighbridge", "check", ENGINE, "--", *_CONTROL, "reload")

    _heading("3/5  A broken reload is caught")
    _tell("This loader forgets one tensor, and raises no error.")
    stage.run("weighbridge", "check", ENGINE, "--", *_CONTROL, "reload-without", FORGOTTEN, expect=Status.FAIL)
    _require_blamed(stage, FORGOTTEN)

    _heading("4/5  One flipped bit is caught, with no reset")
    _tell("`verify` only reads. It holds live weights against a checkpoint, and is safe while serving.")
    stage.run("weighbridge", "manifest", "checkpoint", "-o", "model.manifest")
    stage.run("weighbridge", "verify", ENGINE, "--manifest", "model.manifest")
    stage.run(*_CONTROL, "flip-bit", CORRUPTED)
    if trained:
        stage.run(*_CONTROL, "ask", QUESTION)
        say()
        _tell("Nothing in that answer gives it away. But:")
    stage.run("weighbridge", "verify", ENGINE, "--manifest", "model.manifest", expect=Status.FAIL)
    _require_blamed(stage, CORRUPTED)

    _heading("5/5  How would a 235B model run on eight H200s?")
    if shortfall := transformers_shortfall():
        _tell(f"This step is left out: {shortfall}")
        return
    _tell("The estimator traces the real model on torch's meta device, from its config alone: no weights and no GPU.")
    with progress() as shown:
        shown.update("tracing the model")
        tracing.communicate()
    stage.run("weighbridge", *_ESTIMATE, *_WORKLOAD)


def _fetch_model(stage: Stage, offline: bool) -> bool:
    """Links the trained model into the folder, if it can be had. Otherwise the engine makes a random one."""
    folder = None if offline else models.cached_small_model()
    if not folder and not offline:
        _tell(f"Downloading {models.SMALL_MODEL} to the Hugging Face cache.")
        folder = models.download_small_model()
    if folder:
        (stage.folder / "checkpoint").symlink_to(folder.absolute())
        _tell(f"A separate process holds {models.SMALL_MODEL}.")
    else:
        cause = "Offline" if offline else "The download failed, so the demo goes on offline"
        _tell(f"{cause}: a separate process holds a small model with random weights.")
    return bool(folder)


def _require_blamed(stage: Stage, tensor: str) -> None:
    """A FAIL for some other reason would be the wrong verdict too."""
    failed = next(record for record in stage.ask("history")["records"] if record["verdict"] == "VERDICT_FAIL")
    findings = stage.ask("history", "--id", str(failed["id"]))["records"][0]["report"]["findings"]
    blamed = {finding["tensor"] for finding in findings if finding["severity"] == "SEVERITY_ERROR"}
    if blamed != {tensor}:
        raise CliError(f"the demo failed: the report should have named {tensor} and nothing else", Status.INCONCLUSIVE)


def _heading(title: str) -> None:
    say()
    say(f"== {title} ".ljust(WIDTH, "="), "bold")
    say()


def _tell(text: str) -> None:
    for part in textwrap.wrap(text, WIDTH, break_on_hyphens=False):
        say(part)
