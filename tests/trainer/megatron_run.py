"""Runs in a child: a Megatron-Core trainer takes steps, and syncs each through the integration of slime or miles."""

import importlib
import os
from types import SimpleNamespace

import torch.distributed as dist

from tests.trainer import megatron_cpu, toy_framework
from tests.trainer.megatron_layouts import loaded
from tests.trainer.plain_engine import PlainEngine
from weighbridge.integrations import SetupError, SyncFailed


def swap(one, other):
    return lambda name: name.replace(one, other) if one in name else name.replace(other, one)


class Run:
    def __init__(self, framework, server, layout, **args):
        os.environ["WEIGHBRIDGE_SELECTOR"] = f"server={server.name}"
        self.server, (hf, bridge, self.chunks) = server, loaded(str(server.checkpoint), **layout)
        usual = {"colocate": False, "quantization_config": None, "scale_factor": 1.0, "rename": str}
        self.args = SimpleNamespace(hf_checkpoint=str(server.checkpoint), **usual | args)
        self.args.export = lambda: megatron_cpu.exported(bridge, self.chunks, hf.vocab_size)
        toy_framework.stand_in_for(framework)
        importlib.import_module(f"weighbridge.integrations.{framework}").install(self.args)
        self.actor = toy_framework.MegatronTrainRayActor()
        self.actor.init(self.args, self.chunks, hf)

    def step(self, *, engines=1, **changes):
        """The metrics that the actor would log, and the error that stopped the run."""
        megatron_cpu.step(self.chunks[0])
        before = dict(vars(self.args))
        vars(self.args).update(changes)
        error = None
        try:
            self.actor.update_weights([self.server] * engines)
        except (SetupError, SyncFailed) as stopped:
            error = stopped
        vars(self.args).update(before)
        return self.actor.weight_updater.pop_metrics(), error


def on_real_servers(dense, moe):
    run = Run("slime", dense, {"tp": 2, "pp": 2})
    seen = {"dense": [run.step() for _ in range(2)], "gate and up": run.step(rename=swap("gate_proj", "up_proj"))}
    run = Run("miles", moe, {"pp": 2, "ep": 2}, colocate=True)
    return seen | {"moe": [run.step() for _ in range(2)], "experts": run.step(rename=swap("experts.1.", "experts.2."))}


def on_small_engines(checkpoint):
    """The servers' vocabulary makes each of their steps costly."""
    layout, engine = {"pp": 2, "ep": 2}, PlainEngine("plain", checkpoint)
    os.environ["WEIGHBRIDGE_ON_FAIL"] = "warn"
    run = Run("miles", engine, layout)
    seen = {"only warned": run.step(rename=swap("experts.1.", "experts.2.")), "mended": run.step()}
    del os.environ["WEIGHBRIDGE_ON_FAIL"]

    os.environ["WEIGHBRIDGE_REFERENCE"] = "stream"
    run = Run("slime", engine, layout)
    seen["stream"] = run.step()
    engine.send = lambda *_, **__: None
    seen["local numbers"] = run.step(rename=lambda name: name.replace("experts.2.", "experts.0."))
    del os.environ["WEIGHBRIDGE_REFERENCE"]

    os.environ["WEIGHBRIDGE_ATTACH_SECONDS"] = "0"
    run = Run("slime", engine, layout)
    seen["one never attached"] = run.step(engines=2)
    if dist.get_rank() == 1:
        run.chunks[0].decoder.layers[0].self_attention.q_layernorm.weight.data[0] += 1
    seen["drift"] = run.step()
    del os.environ["WEIGHBRIDGE_ATTACH_SECONDS"]

    engine = PlainEngine("quantised", checkpoint)
    run = Run("slime", engine, layout, colocate=True, quantization_config={"quant_method": "fp8"})
    seen["quantised"] = run.step()
    seen["scales"] = run.step(scale_factor=2.0)
    seen["quantised gate and up"] = run.step(rename=swap("gate_proj", "up_proj"))
    return seen
