"""The real servers that the tests share, and which of them a test needs."""

import json

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
OVERRIDES = {"rms_norm_eps": 1e-4, "rope_scaling": YARN}
DROP_IN = {"WEIGHBRIDGE": "1"}
WATCHDOG_SECONDS = 6
SPAWNED = {"TEST_START_METHOD": "spawn"}
"""As SGLang does it. The other servers fork their ranks, which saves each an import of SGLang."""
ROUTED = {"checkpoint": "qwen3", "env": {"WEIGHBRIDGE_ALLOW_QUARANTINE": "1", "WEIGHBRIDGE_LABELS": "pool=routed"}}
SERVERS = {
    "smollm": {"checkpoint": "smollm", "env": DROP_IN | SPAWNED},
    "deepseek": {"checkpoint": "deepseek_v3", "env": DROP_IN},
    "fp8": {"checkpoint": "fp8", "env": DROP_IN | {"TEST_FP8": "float32"}},
    "ue8m0": {"checkpoint": "fp8", "env": DROP_IN | {"TEST_FP8": "ue8m0"}},
    "online_fp8": {"checkpoint": "llama", "args": ["--quantization", "fp8"], "env": {"TEST_FP8": "online"}},
    # This one keeps SGLang's own checker behind /weights_checker.
    "qwen3_tp2": {
        "checkpoint": "qwen3",
        "ranks": 2,
        "args": ["--tp", "2"],
    },
    "watchdog": {"checkpoint": "qwen3", "ranks": 2, "args": ["--tp", "2", "--watchdog-timeout", str(WATCHDOG_SECONDS)]},
    "overridden": {"checkpoint": "qwen3", "args": ["--json-model-override-args", json.dumps(OVERRIDES)]},
    "qwen3_moe": {"checkpoint": "qwen3_moe", "env": DROP_IN},
    "no_daemon": {
        "checkpoint": "qwen3",
        "ranks": 4,
        "args": ["--tp", "2", "--pp-size", "2"],
        "env": DROP_IN | {"WEIGHBRIDGE_ADDRESS": "", "WEIGHBRIDGE_SNAPSHOT": "fingerprints"},
    },
    # This one also goes by its default name, and does not consent to resets.
    "lora": {
        "checkpoint": "qwen3",
        "args": [
            "--enable-lora",
            "--lora-backend",
            "torch_native",
            "--max-lora-rank",
            "4",
            "--lora-target-modules",
            "o_proj",
        ],
        "env": {"TEST_LORA": "1", "WEIGHBRIDGE_ENGINE": "", "WEIGHBRIDGE_ALLOW_RESET": "0"},
    },
    "draft": {
        "checkpoint": "qwen3",
        "args": [
            *("--speculative-algorithm", "STANDALONE", "--speculative-draft-model-path", "{checkpoint}"),
            *("--speculative-num-steps", "1", "--speculative-eagle-topk", "1", "--speculative-num-draft-tokens", "2"),
            "--skip-server-warmup",
        ],
        "env": DROP_IN | {"TEST_DRAFT": "1"},
    },
    "routed_a": ROUTED,
    "routed_b": ROUTED,
    "0.5.12": {
        "checkpoint": "qwen3_moe",
        "release": "0.5.12",
        "ranks": 2,
        "args": ["--tp", "2"],
        "env": DROP_IN | SPAWNED,
    },
    "verl": {"checkpoint": "fp8", "release": "0.5.12", "env": DROP_IN | {"TEST_FP8": "float32"}},
    "0.5.16": {"checkpoint": "deepseek_v3", "release": "0.5.16", "env": DROP_IN | SPAWNED},
}
# Servers of their own for the mutation test, whose counts must not depend on what other tests have done.
MUTATED = {f"mutated_{name}": SERVERS[name] for name in ("overridden", "qwen3_moe", "deepseek", "fp8", "lora")}
SERVERS |= MUTATED
# A test that needs only these runs on a second worker.
APART = {"smollm", "deepseek", "fp8", "ue8m0", "online_fp8", "verl", "0.5.16", *MUTATED}


def servers_of(item):
    named = [*item.function.__code__.co_consts, *getattr(getattr(item, "callspec", None), "params", {}).values()]
    words = [word for value in named for word in (value if isinstance(value, tuple) else [value])]
    return {word for word in words if isinstance(word, str) and word in SERVERS}


def server_group(item):
    return "other servers" if servers_of(item) and servers_of(item) <= APART else "servers"
