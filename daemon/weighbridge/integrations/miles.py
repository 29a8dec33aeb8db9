"""Verifies every weight sync of miles.

python -m weighbridge.integrations.miles --address HOST:7420 train.py ...
"""

from collections.abc import Mapping
from typing import Any

from weighbridge.integrations.errors import SetupError
from weighbridge.integrations.hooking import require
from weighbridge.integrations.launcher import launch
from weighbridge.integrations.megatron_sync import MegatronSync

__all__ = ["install"]


class MilesSync(MegatronSync):
    package = "miles"

    @classmethod
    def refuse_unsupported(cls, args: Any) -> None:
        if require("miles.utils.multi_lora", "is_multi_lora_enabled")(args):
            raise SetupError("a sync of several LoRA adapters cannot be verified: switch the integration off")

    def adapter(self) -> Mapping[str, Any] | None:
        return require(self.updater, "_lora_config") if getattr(self.updater, "is_lora", False) else None


def install(args: Any) -> None:
    """For --custom-megatron-init-path."""
    MilesSync.install(args)


if __name__ == "__main__":
    launch("weighbridge.integrations.miles")
