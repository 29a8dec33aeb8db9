"""Names a checkpoint so that the daemon reads what the engine loaded."""

from contextlib import suppress
from pathlib import Path


def pinned(source: str, revision: str | None) -> str:
    """A hub id gains the commit that this host's cache resolves it to, since a branch moves on. Asks no network."""
    if not source or Path(source).exists() or "://" in source:
        return source
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError, OSError):
        if isinstance(config := try_to_load_from_cache(source, "config.json", revision=revision), str):
            revision = Path(config).parent.name
    return f"{source}@{revision}" if revision else source
