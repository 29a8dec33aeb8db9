"""The parts of a served model that an RL trainer does not hold, and that the engines keep from their checkpoint."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from weighbridge.checker.errors import BadInput
from weighbridge.checker.names import layer_of
from weighbridge.checker.verify import Manifest
from weighbridge.checker.verify.reference.from_checkpoint import manifest_of_part

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_FROZEN = re.compile(
    r"(?:^|\.)(?:visual|vision_\w+|audio\w*|\w*_projector|embed_(?:vision|audio)|mtp)\.|\.(?:input|k|v)_scale$"
)


def frozen_parts(
    checkpoint: str, config: Mapping[str, Any], *, whole: bool = False, group: "ProcessGroup | None" = None
) -> Manifest:
    """Towers, MTP layers and calibrated scales; under an adapter, the `whole`.

    Anything else that the trainer lacks stays unverified: to take it from the checkpoint would pass a dropped tensor.
    """
    layers = (config.get("text_config") or config).get("num_hidden_layers") or float("inf")

    def is_frozen(name: str) -> bool:
        return whole or _FROZEN.search(name) is not None or (layer_of(name) or 0) >= layers

    try:
        return manifest_of_part(checkpoint, is_frozen, group=group)
    except BadInput:
        if whole:
            raise
        return Manifest.of_entries([])  # Engines that start with dummy weights need only a config.
