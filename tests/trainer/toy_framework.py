"""The calls that slime and miles make in a sync, under their names. Neither is on a package index.

The actor builds an updater, and connects it to its engines. A sync bumps the version, pauses and flushes the engines,
converts and quantises each tensor, sends buckets, and lets them continue. The actor's log then pops its metrics.
Megatron Bridge does the gathering.
"""

import sys

import torch
import torch.distributed as dist

from tests.checker.quantisers import block_fp8

MODULES = (
    *("backends.megatron_utils.actor", "backends.megatron_utils.megatron_to_hf"),
    *("utils.distributed_utils", "utils.multi_lora"),
)


def stand_in_for(package):
    sys.modules.update({f"{package}.{name}": sys.modules[__name__] for name in MODULES})


def get_gloo_group():
    return dist.group.WORLD


def is_multi_lora_enabled(args):
    return False


def quantize_params(args, megatron_name, converted_named_params, quantization_config):
    outputs = []
    for name, tensor in converted_named_params:
        if quantization_config and name.endswith("_proj.weight"):
            codes, scales = block_fp8(tensor)
            outputs += [(name, codes), (f"{name}_scale_inv", scales * args.scale_factor)]
        else:
            outputs.append((name, tensor))
    return outputs


def convert_to_hf(args, model_name, name, param, quantization_config=None):
    return quantize_params(args, name, [(args.rename(name), param.bfloat16())], quantization_config)


class UpdateWeightFromDistributed:
    """It reads the live model."""

    def __init__(self, args, model, weights_getter, quantization_config):
        self.args, self.model, self.quantization_config, self.weight_version = args, model, quantization_config, 0

    def connect_rollout_engines(self, rollout_engines, rollout_engine_lock):
        self.rollout_engines = rollout_engines

    def pop_metrics(self):
        return {"perf/update_weights_time": 1.0}

    def gathered(self):
        return self.args.export()

    def converts(self):
        return dist.get_rank() == 0

    def update_weights(self):
        self.weight_version += 1
        tensors = self.gathered()
        if self.converts():
            made = [convert_to_hf(self.args, "", *item, self.quantization_config) for item in tensors.items()]
            buckets = [dict(pair for pairs in part for pair in pairs) for part in (made[:5], made[5:])]
        for engine in self.rollout_engines if dist.get_rank() == 0 else ():
            engine.must("/pause_generation")
            engine.must("/flush_cache")
            engine.send(*buckets, weight_version=str(self.weight_version), flush_cache=False)
            engine.must("/continue_generation")
        dist.barrier()


class UpdateWeightFromTensor(UpdateWeightFromDistributed):
    """Colocated: the model's memory has been given up, and every rank converts a backup."""

    def __init__(self, args, model, weights_getter, quantization_config):
        super().__init__(args, model, weights_getter, quantization_config)
        self.weights_getter, self._ipc_gather_group = weights_getter, None

    def gathered(self):
        return self.args.backup_exported

    def converts(self):
        return True


class Backuper:
    def __init__(self, source_getter):
        self._source_getter, self.copies = source_getter, {}


class MegatronTrainRayActor:
    def init(self, args, model, hf_config):
        self.args, self.model, self.hf_config = args, model, hf_config
        self.weights_backuper = Backuper(model[0].named_parameters)
        kind = UpdateWeightFromTensor if args.colocate else UpdateWeightFromDistributed
        self.weight_updater = kind(args, model, lambda: self.weights_backuper.copies, args.quantization_config)

    @torch.no_grad()
    def update_weights(self, engines):
        self.weight_updater.connect_rollout_engines(engines, None)
        self.weights_backuper.copies = {name: one.clone() for name, one in self.model[0].named_parameters()}
        if self.args.colocate:
            self.args.backup_exported = self.args.export()
            for parameter in self.model[0].parameters():
                parameter.fill_(torch.nan)
        try:
            self.weight_updater.update_weights()
        finally:
            self.model[0].load_state_dict(self.weights_backuper.copies, strict=False)
