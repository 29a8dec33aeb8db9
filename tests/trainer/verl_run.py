"""Runs in a child: verl's own checkpoint manager, worker method, SGLang adapter and FP8 quantiser, in one process.

Ray's actors are replaced by the objects themselves, and the training engine by a transformers model.
"""

import asyncio
import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import cpu_shims

cpu_shims.allow_torchvision()

import aiohttp  # noqa: E402
import ray  # noqa: E402
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from omegaconf import OmegaConf  # noqa: E402
from sglang.srt.utils import MultiprocessingSerializer  # noqa: E402
from transformers import AutoModelForCausalLM  # noqa: E402
from verl.checkpoint_engine import CheckpointEngineManager  # noqa: E402
from verl.utils import fp8_utils  # noqa: E402
from verl.utils.tracking import Tracking  # noqa: E402
from verl.workers import engine_workers  # noqa: E402
from verl.workers.config import CheckpointEngineConfig, RolloutConfig  # noqa: E402
from verl.workers.rollout.base import get_rollout_class  # noqa: E402
from verl.workers.rollout.sglang_rollout import sglang_rollout  # noqa: E402

from tests.support.sglang_server import ADMIN_KEY  # noqa: E402
from weighbridge.integrations import SyncFailed  # noqa: E402


def method(function):
    return SimpleNamespace(remote=function)


def handle_of(worker):
    """What crosses between Ray's processes is pickled."""
    return SimpleNamespace(__ray_call__=method(lambda function: pickle.loads(pickle.dumps(function(worker)))))


def server_actor(name, url):
    async def address():
        return "127.0.0.1", int(url.rpartition(":")[2])

    calls = {"get_server_address": method(address), "set_global_steps": method(lambda _: asyncio.sleep(0))}
    return SimpleNamespace(_actor_id=SimpleNamespace(hex=lambda: name), **calls)


class Fp8Pickler(pickle.Pickler):
    def reducer_override(self, value):
        """torch cannot read its own plain pickle of an FP8 tensor, unless the storage is one of bytes."""
        if not isinstance(value, torch.Tensor) or value.dtype is not torch.float8_e4m3fn:
            return NotImplemented
        _, (storage, *layout) = value.view(torch.uint8).__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return torch._utils._rebuild_tensor_v3, (storage, *layout[:5], value.dtype)


def by_value(value):
    """Where a GPU's tensors go as IPC handles."""
    Fp8Pickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()


def without_ray_or_a_gpu(actor):
    ray.get, ray.get_actor = lambda result: result, lambda _: actor
    sglang_rollout._to_ipc_device = lambda tensor: tensor
    MultiprocessingSerializer.serialize = by_value
    engine_workers.get_torch_device = lambda: SimpleNamespace(empty_cache=int, synchronize=int)
    engine_workers.log_gpu_memory_usage = engine_workers.set_expandable_segments = lambda *_, **__: None
    start = aiohttp.ClientSession.__init__
    key = {"Authorization": f"Bearer {ADMIN_KEY}"}
    aiohttp.ClientSession.__init__ = lambda self, **options: start(self, **options | {"headers": key})


class Engine:
    is_param_offload_enabled = False

    def __init__(self, masters, served):
        self.module = AutoModelForCausalLM.from_pretrained(masters, dtype=torch.float32)
        self.module.config.dtype = torch.bfloat16
        self.model_config = SimpleNamespace(hf_config=self.module.config, local_path=served, trust_remote_code=False)
        self.model_config.lora, self.model_config.lora_rank, self.model_config.lora_adapter_path = {}, 0, None
        self.export = lambda tensors: tensors

    def get_per_tensor_param(self, layered_summon=False, base_sync_done=False):
        return iter(self.export(self.module.state_dict()).items()), None


def run(name, url, served, masters, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=0, world_size=1)
    without_ray_or_a_gpu(actor := server_actor(name, url))
    engine = Engine(masters, served)
    rollout = RolloutConfig(name="sglang", tensor_model_parallel_size=1, quantization="fp8", free_cache_engine=False)
    worker = object.__new__(engine_workers.ActorRolloutRefWorker)
    worker.config = OmegaConf.create({"rollout": {"name": "sglang", "quantization": "fp8", "free_cache_engine": False}})
    worker.actor, worker.layered_summon, worker.peft_merge = SimpleNamespace(engine=engine), False, False
    worker.rollout = get_rollout_class("sglang")(rollout, engine.model_config, None)

    def update_weights(**options):
        with ThreadPoolExecutor(1) as pool:
            return [pool.submit(asyncio.run, worker.update_weights(**options)).result()]

    group = SimpleNamespace(workers=[handle_of(worker)], update_weights=update_weights)
    replica = SimpleNamespace(workers=group.workers, servers=[actor], nnodes=1)
    manager = CheckpointEngineManager(CheckpointEngineConfig(backend="naive"), group, [replica])
    logged, tracking = {}, Tracking("project", "experiment", default_backend=[])
    tracking.logger["test"] = SimpleNamespace(log=lambda data, step: logged.update({step: data}))
    optimiser, tokens = torch.optim.SGD(engine.module.parameters(), 0.1, weight_decay=0.2), torch.arange(8)[None]

    def step(number):
        engine.module(tokens, labels=tokens).loss.backward()
        optimiser.step()
        error = None
        try:
            manager.update_weights(number)
        except SyncFailed as stopped:
            error = str(stopped)
        tracking.log(data={"reward": 1.0}, step=number)
        return logged[number], error

    seen = {"healthy": [step(1), step(2)]}
    quantise = fp8_utils.scaled_fp8_blockwise
    fp8_utils.scaled_fp8_blockwise = lambda weight, **options: quantise(weight * 2, **options)
    seen["scales"] = step(3)
    fp8_utils.scaled_fp8_blockwise = quantise
    engine.export = lambda tensors: {key: one for key, one in tensors.items() if key != "model.norm.weight"}
    seen["dropped"] = step(4)
    return seen
