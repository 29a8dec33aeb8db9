"""Fetches the model that the demo's engine holds."""

import sys
from pathlib import Path

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SMALL_MODEL_FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
]
_HUB_PATIENCE = 10.0


def cached_small_model() -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    paths = [try_to_load_from_cache(SMALL_MODEL, name) for name in _SMALL_MODEL_FILES]
    return Path(str(paths[0])).parent if all(isinstance(path, str) for path in paths) else None


def download_small_model() -> Path | None:
    """None if the hub cannot be reached, or will not give the files."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url
    from huggingface_hub.utils import disable_progress_bars

    from weighbridge.cli.terminal import is_terminal

    if not is_terminal(sys.stderr):
        disable_progress_bars()
    try:
        # The download itself would retry for minutes on a network that drops packets.
        get_hf_file_metadata(hf_hub_url(SMALL_MODEL, "config.json"), timeout=_HUB_PATIENCE)
        for name in _SMALL_MODEL_FILES:
            hf_hub_download(SMALL_MODEL, name)
    except Exception:  # The hub's client, its HTTP library and its storage back end each raise kinds of their own.
        return None
    return cached_small_model()
