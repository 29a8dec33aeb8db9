"""Runs the README's commands and code, and parses the commands in the rest of the manual."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import typer

from tests.install.environments import ROOT, run
from weighbridge.cli.children import Child
from weighbridge.cli.demo import control
from weighbridge.cli.main import build_app

README = ROOT / "README.md"
# test_packages.py installs and runs the demo, and tests/sglang starts servers with these variables.
COVERED_ELSEWHERE = re.compile(
    r"git clone|cd |(\S*pip|uv pip) install|source |\. |export |python3? -m sglang|sglang serve|weighbridge demo"
)
DEFAULT_ADDRESS = "127.0.0.1:7420"
PRELUDE = """
import transformers
model = transformers.AutoModelForCausalLM.from_pretrained("checkpoint")
"""


def blocks(page, *languages):
    found = re.findall(r"^ *```(\w*)\n(.*?)^ *```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [code for language, code in found if language in languages]


def commands(page):
    """The simple commands in a page's shell blocks, without their variables and redirections."""
    for text in "".join(blocks(page, "sh", "bash", "shell")).replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(text, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        words, redirected = [], False
        for word in [*lexer, ";"]:
            if word in (";", "&", "&&", "||", "|"):
                if words:
                    yield [words[0].removeprefix(".venv/bin/"), *words[1:]]
                words, redirected = [], False
            elif not (redirected := redirected or word[:1] in ("<", ">")) and (words or not re.match(r"\w+=", word)):
                words.append(word)


def test_every_command_in_the_manual_has_only_options_that_exist():
    group = typer.main.get_command(build_app())
    found = [
        words for page in [README, *ROOT.glob("docs/*.md")] for words in commands(page) if words[0] == "weighbridge"
    ]
    assert len(found) > 10
    for _, name, *arguments in (words for words in found if not words[1].startswith("-")):
        assert name in group.commands
        command = group.commands[name]
        if hasattr(command, "commands"):
            command = command.commands[arguments[0]]
        options = {option for parameter in command.params for option in parameter.opts + parameter.secondary_opts}
        own = arguments[: arguments.index("--")] if "--" in arguments else arguments
        assert {word.partition("=")[0] for word in own if re.match("--?[a-z]", word)} <= options | {"--help"}, (
            name,
            own,
        )


@pytest.mark.slow
def test_the_readmes_commands_and_code_run(tmp_path):
    (tmp_path / "reload.sh").write_text(f"#!/bin/sh\nexec {shlex.join([sys.executable, control.__file__])} reload\n")
    (tmp_path / "reload.sh").chmod(0o755)
    # Only the address differs from the README's, since this host may have a daemon of its own there.
    address = "unix:daemon.sock"
    variables = {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
        "WEIGHBRIDGE_ADDRESS": address,
        "WEIGHBRIDGE_STATE_DIR": str(tmp_path / "state"),
        "HF_HUB_OFFLINE": "1",
    }
    with ExitStack() as cleanup:

        def start(*command, ready):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            child = cleanup.enter_context(Child(command, cwd=tmp_path, env=os.environ | variables, **pipes))
            cleanup.callback(child.stop)
            assert child.stdout.readline().startswith(ready)

        ran = set()
        for words in commands(README):
            words = [word.replace(DEFAULT_ADDRESS, address) for word in words]
            if words[:2] == ["weighbridge", "serve"] and "serve" not in ran:
                start(*words, *([] if "--listen" in words else ["--listen", address]), ready="listening on")
                start(sys.executable, "-m", "weighbridge.cli.demo.engine", "policy", "checkpoint", ready="ready")
            elif words[0] == "make":
                run("make", "--dry-run", *words[1:], cwd=ROOT)
            elif COVERED_ELSEWHERE.match(" ".join(words)):
                continue
            else:
                assert words[0] in ("weighbridge", "./reload.sh") and "serve" not in words[:2], f"cannot test {words}"
                ending = ["--count", "1"] if words[1:2] == ["watch"] else []
                offline = {} if "serve" in ran else {"WEIGHBRIDGE_ADDRESS": ""}
                run(*words, *ending, cwd=tmp_path, **variables | offline)
            ran.update(words[1:2])
        assert {"demo", "test", "serve", "verify", "check", "estimate"} <= ran
        if code := "".join(blocks(README, "python")):
            run(sys.executable, "-c", PRELUDE + code.replace(DEFAULT_ADDRESS, address), cwd=tmp_path, **variables)
