"""TRL's real GRPOTrainer, with a real vLLM in its own process."""

import os
import tempfile

from tests.support import sglang_checkpoints as checkpoints
from tests.support.trainer_process import call_with_trainers
from tests.support.vllm_process import vllm_environment


def on_the_cpu(generation):
    """TRL sizes vLLM's cache as a share of a GPU, and has it capture graphs."""
    make = generation.LLM
    cpu = {"enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}, "kv_cache_memory_bytes": 64 << 20}
    generation.LLM = lambda **options: make(**options | cpu)


def train(checkpoint):
    import peft
    import torch
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer
    from trl.generation import vllm_generation

    from weighbridge.integrations import SyncFailed
    from weighbridge.integrations.trl import WeighbridgeCallback

    on_the_cpu(vllm_generation)
    options = {"max_steps": 2, "per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": 3}
    options |= {"use_cpu": True, "bf16": False, "logging_steps": 1, "save_strategy": "no", "report_to": "none"}
    options |= {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": 128, "learning_rate": 0.01}
    trainer = GRPOTrainer(
        checkpoint,
        reward_funcs=lambda completions, **_: [float(number) for number in range(len(completions))],
        args=GRPOConfig(tempfile.mkdtemp(dir=checkpoint), gradient_checkpointing=False, **options),
        train_dataset=Dataset.from_dict({"prompt": ["The capital of France is"] * 4}),
        peft_config=peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"]),
    )
    generation = trainer.vllm_generation
    send = generation.sync_weights
    trainer.add_callback(WeighbridgeCallback(trainer))
    trainer.train()
    seen = {"log": trainer.state.log_history[:2], "version": generation.llm.get_weight_version()}

    def sync():
        for parameter in trainer.model.parameters():
            if parameter.requires_grad:
                parameter.data.add_(torch.randn_like(parameter), alpha=0.05)
        try:
            generation.sync_weights()
        except SyncFailed as error:
            return str(error)
        return "passed"

    merge = vllm_generation._merge_lora
    for reference in ("shards", "stream"):
        os.environ["WEIGHBRIDGE_REFERENCE"], generation.sync_weights = reference, send
        WeighbridgeCallback(trainer)
        vllm_generation._merge_lora = merge
        seen[f"merged, by {reference}"] = sync()
        vllm_generation._merge_lora = lambda _, weight: weight
        seen[f"never merged, by {reference}"] = sync()
    return seen


def test_each_grpo_step_verifies_and_an_adapter_that_was_not_merged_stops_the_run(folder, daemon):
    checkpoint = str(checkpoints.tiny("qwen3", folder / "model"))
    env = {"WEIGHBRIDGE_ADDRESS": daemon.address, "VLLM_ENABLE_V1_MULTIPROCESSING": "0", "MASTER_ADDR": "127.0.0.1"}
    seen = call_with_trainers(train, checkpoint, engine=vllm_environment(), env=env, own_network=True)
    assert [(entry["step"], entry["weighbridge/pass"]) for entry in seen["log"]] == [(1, 1.0), (2, 1.0)]
    assert all(entry["weighbridge/verify_seconds"] > 0 and entry["grad_norm"] > 0 for entry in seen["log"])
    assert seen["version"] == "1"
    for reference in ("shards", "stream"):
        assert seen[f"merged, by {reference}"] == "passed"
        assert all(word in seen[f"never merged, by {reference}"] for word in ("FAIL", "q_proj", "down_proj"))
