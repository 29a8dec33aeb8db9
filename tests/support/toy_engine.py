"""A small attached engine in a process of its own, for tests that need real ranks to corrupt, freeze or kill.

    with ToyRank(daemon.address, "policy", rank=1, world_size=2, group_id="a", allow_reset=True) as rank:
        rank.run("flip()")
        rank.run("with agent.updating('7'): load(seed=7)")
        rank.stall()  # reaches no safe point until rank.resume(); the link stays up

Keyword arguments go to `attach`. `run` executes code on the engine's thread, with `model`, `agent`, `torch`, `flip()`
and `load(seed)` in scope, and returns an expression's value. `pid` is for signals. Ranks are forked from a server that
has imported torch, so only the first one is slow to start.
"""

import multiprocessing
import os
import tempfile
import traceback

WIDTH = 64
LAYERS = 2
WAIT_SECONDS = 300

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch", "numba", "tests.support.warm_ranks"])


def toy_model(seed=0):
    import torch

    torch.manual_seed(seed)
    model = torch.nn.Module()
    model.layers = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))
    return model.to(torch.bfloat16).requires_grad_(False)


def _serve(pipe, address, name, seed, environment, options):
    os.environ.update(environment)
    tempfile.tempdir = None  # The server that forked this process had settled on one.
    import torch

    from weighbridge.agent import attach

    model = toy_model(seed)

    def load(seed=seed):
        model.load_state_dict(toy_model(seed).state_dict())

    def flip():
        model.layers[1].weight.view(torch.int16)[3, 5] ^= 1

    with attach(model, name, address, **options) as agent:
        scope = {"model": model, "agent": agent, "torch": torch, "load": load, "flip": flip, "stalled": False}
        while True:
            if not scope["stalled"]:
                agent.poll(timeout=0.02)
            if pipe.poll(0.02 if scope["stalled"] else 0):
                try:
                    code = pipe.recv()
                except EOFError:
                    return
                pipe.send(_execute(code, scope))


def _execute(code, scope):
    try:
        try:
            compiled = compile(code, "<test>", "eval")
        except SyntaxError:
            compiled = compile(code, "<test>", "exec")
        return True, eval(compiled, scope)
    except Exception:
        return False, traceback.format_exc()


class ToyRank:
    def __init__(self, address, name="policy", *, seed=0, wait=True, env=None, **options):
        self._pipe, theirs = _CONTEXT.Pipe()
        self.process = _CONTEXT.Process(target=_serve, args=(theirs, address, name, seed, env or {}, options))
        self.process.daemon = True
        self.process.start()
        theirs.close()
        self.pid = self.process.pid
        if wait:
            self.wait_until_attached()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()

    def run(self, code):
        self._pipe.send(code)
        assert self._pipe.poll(WAIT_SECONDS), f"the rank did not answer {code!r}"
        succeeded, result = self._pipe.recv()
        assert succeeded, result
        return result

    def wait_until_attached(self):
        self.run(f"agent.wait_until_attached({WAIT_SECONDS / 2})")

    def stall(self):
        self.run("stalled = True")

    def resume(self):
        self.run("stalled = False")

    def kill(self):
        self.process.kill()
        self.process.join()
        self._pipe.close()
