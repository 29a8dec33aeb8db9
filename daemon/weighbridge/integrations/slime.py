"""Verifies every weight sync of slime.

python -m weighbridge.integrations.slime --address HOST:7420 train.py ...
"""

from typing import Any

from weighbridge.integrations.errors import SetupError
from weighbridge.integrations.launcher import launch
from weighbridge.integrations.megatron_sync import MegatronSync

__all__ = ["install"]


class SlimeSync(MegatronSync):
    package = "slime"

    @classmethod
    def refuse_unsupported(cls, args: Any) -> None:
        if (
            getattr(args, "update_weight_transport", "") == "disk"
            and getattr(args, "update_weight_mode", "") != "delta"
        ):
            raise SetupError(
                "with --update-weight-transport disk, the engines reload after the trainer's sync has ended, so it "
                "cannot verify them. Run `weighbridge watch`, which holds them against the checkpoint that they load"
            )


def install(args: Any) -> None:
    """For --custom-megatron-init-path."""
    SlimeSync.install(args)


if __name__ == "__main__":
    launch("weighbridge.integrations.slime")
