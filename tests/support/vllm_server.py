"""A real vLLM server on the CPU. It listens on a Unix socket."""

import base64
import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import cloudpickle
import httpx
from safetensors import safe_open

from tests.support.sglang_server import START_SECONDS, can_unshare
from tests.support.vllm_process import SHIMS, vllm_environment

PROMPT = list(range(5, 200))
"""Longer than a block of the prefix cache."""


class VLLMServer:
    """`name` is its engine name, and `checkpoint` the folder that it started from. Keep the path of `folder` short."""

    def __init__(self, name, checkpoint, folder, *, args=(), env=None):
        self.name, self.checkpoint, self.folder = name, Path(checkpoint), Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        socket = str(self.folder / "http.sock")
        self._http = httpx.Client(transport=httpx.HTTPTransport(uds=socket), base_url="http://localhost", timeout=300)
        environment = vllm_environment() | {
            "TEST_PROBE": "1",
            "VLLM_SERVER_DEV_MODE": "1",
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
            **(env or {}),
        }
        command = [sys.executable, str(SHIMS / "serve.py"), "serve", str(checkpoint), "--uds", socket]
        command += ["--served-model-name", "model", "--enforce-eager", "-cc", '{"custom_ops":["none"]}']
        command += ["--max-model-len", "256", "--kv-cache-memory-bytes", str(64 << 20), *args]
        # torch's store binds every interface, so the server gets a network of its own where that is allowed.
        if can_unshare():
            command, environment["TEST_OWN_NETWORK"] = ["unshare", "-n", *command], "1"
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )

    def wait_until_ready(self):
        deadline = time.monotonic() + START_SECONDS
        while "Application startup complete" not in self.log:
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"vLLM did not start:\n{self.log[-8000:]}")
            time.sleep(0.25)

    def stop(self):
        self._http.close()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    @property
    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def health(self, route="/health"):
        return self._http.get(route).status_code

    def post(self, route, **body):
        return self._http.post(route, json=body)

    def must(self, route, **body):
        reply = self.post(route, **body)
        assert reply.status_code == 200, f"{route}: {reply.status_code} {reply.text}\n{self.log[-4000:]}"
        return reply.json() if reply.text.startswith("{") else reply.text

    def generate(self, model="model", tokens=4):
        options = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        return self.must("/v1/completions", model=model, prompt=PROMPT, **options)["choices"][0]["token_ids"]

    def reload(self, checkpoint=None):
        self.must(
            "/collective_rpc", method="reload_weights", kwargs={"weights_path": str(checkpoint or self.checkpoint)}
        )

    def transfer(self, checkpoint, *, without=None, version=None):
        """Sends a checkpoint through vLLM's weight transfer, in two buckets."""
        with safe_open(Path(checkpoint) / "model.safetensors", "pt") as file:
            names = [name for name in list(file.keys()) if name != without]
        self.must("/start_weight_update")
        for bucket in (names[:7], names[7:]):
            self.must("/update_weights", update_info={"path": str(checkpoint), "names": bucket})
        self.must("/finish_weight_update", weight_version=version)

    def load_directly(self, checkpoint, *, without=None):
        """As colocated TRL does: one call of the model's `load_weights` for each tensor."""

        def load(worker):
            from safetensors.torch import load_file

            for name, tensor in load_file(f"{checkpoint}/model.safetensors").items():
                if name != without:
                    worker.get_model().load_weights([(name, tensor)])

        self.on_workers(load)

    def on_workers(self, function):
        """Returns `function(worker)` of each rank."""
        call = base64.b64encode(cloudpickle.dumps(function)).decode()
        replies = self.must("/collective_rpc", method="probe", args=[call])["results"]
        results = [cloudpickle.loads(base64.b64decode(reply)) for reply in replies]
        assert all(succeeded for succeeded, _ in results), results
        return [result for _, result in results]

    @contextlib.contextmanager
    def flipped(self, pick, rank=0):
        """Flips the lowest bit of the last element of `pick(model)` on one rank, and back afterwards."""

        def flip(worker):
            import torch

            if worker.rank == rank:
                tensor = pick(worker.get_model()).data
                tensor[(-1,) * tensor.dim()].view(
                    torch.int16 if tensor.element_size() == 2 else torch.int32
                ).bitwise_xor_(1)

        self.on_workers(flip)
        try:
            yield
        finally:
            self.on_workers(flip)
