"""What a PEFT model's weights become when its adapter is merged. The model itself is left as it is."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from weighbridge.checker.formats.numbers import WIDE_FLOATS
from weighbridge.trainer.placement import gathered, plain_name


def _is_tuned(module: nn.Module) -> bool:
    return hasattr(type(module), "adapter_layer_names") and "base_layer" in module._modules


def _is_saved_whole(module: nn.Module) -> bool:
    return "modules_to_save" in module._modules and "original_module" in module._modules


class Adapter:
    """The layers that PEFT has put into a model."""

    def __init__(self, model: nn.Module) -> None:
        self._layers: dict[str, Any] = {}
        inside = None
        for path, module in model.named_modules():
            if (inside is None or not path.startswith(inside)) and (_is_tuned(module) or _is_saved_whole(module)):
                self._layers[inside := f"{path}."] = module

    def __bool__(self) -> bool:
        return bool(self._layers)

    @property
    def is_merged(self) -> bool:
        return any(_is_tuned(layer) and layer.merged for layer in self._layers.values())

    def own_names(self) -> Iterator[str]:
        """The tensors that a merged model no longer has."""
        for prefix, layer in self._layers.items():
            plain = {prefix + name for name in _plain(layer).state_dict(keep_vars=True)}
            names = (plain_name(prefix + name) for name in layer.state_dict(keep_vars=True))
            yield from set(names).difference(map(plain_name, plain))

    def ways(self) -> tuple[bool, ...]:
        """The values of `safe_merge` that can differ. With it, a wider delta is rounded before it is added."""
        dtypes = {one.dtype for layer in self._layers.values() if _is_tuned(layer) for one in layer.parameters()}
        if not dtypes.issubset(WIDE_FLOATS):
            return ()  # A quantised base is merged by dequantising, in the framework's own way.
        return (False, True) if len(dtypes) > 1 and not self.is_merged else (False,)

    @torch.no_grad()
    def merged(self, *, safe: bool) -> Iterator[tuple[str, torch.Tensor]]:
        """PEFT's own merge, on a copy of one layer at a time."""
        for prefix, layer in self._layers.items():
            if _is_tuned(layer) and not layer.merged:
                inner = layer = _copy_of(layer)
                while _is_tuned(inner):  # Each adapted parameter of a module has a wrapper of its own.
                    inner.merge(safe_merge=safe)
                    inner = inner.base_layer
            yield from _plain(layer).state_dict(prefix=prefix, keep_vars=True).items()


def _plain(layer: Any) -> nn.Module:
    if _is_tuned(layer):
        return layer.get_base_layer()
    active = [name for name in layer.active_adapters if name in layer.modules_to_save]
    return layer.modules_to_save[active[0]] if active else layer.original_module


def _copy_of(module: nn.Module) -> Any:
    """With whole tensors of its own. `deepcopy` would copy shards, and FSDP refuses it."""
    twin = object.__new__(type(module))
    vars(twin).update({key: copy.copy(v) if isinstance(v, dict | list | set) else v for key, v in vars(module).items()})
    twin._modules = {key: None if child is None else _copy_of(child) for key, child in module._modules.items()}
    twin._parameters = {
        key: None if one is None else nn.Parameter(gathered(one), requires_grad=False)
        for key, one in module._parameters.items()
    }
    return twin
