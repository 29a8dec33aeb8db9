"""Puts hooks into a framework that is installed as it was released, and says so clearly when one has moved."""

import importlib
import importlib.abc
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from weighbridge.integrations.errors import SetupError


def moved(what: str) -> SetupError:
    return SetupError(
        f"Weighbridge hooks {what}, which this release of the framework lacks. Use a release that its RL guide lists, "
        "or switch the integration off and run `weighbridge watch`, which checks what arrives under any framework"
    )


def require(owner: Any, name: str, *parameters: str) -> Any:
    """`owner`'s attribute, which must take `parameters`. An owner given as text is a module."""
    label = owner if isinstance(owner, str) else getattr(owner, "__name__", type(owner).__name__)
    try:
        found = getattr(importlib.import_module(owner) if isinstance(owner, str) else owner, name)
    except (ImportError, AttributeError) as error:
        raise moved(f"{label}.{name}") from error
    if parameters and not set(parameters).issubset(inspect.signature(found).parameters):
        raise moved(f"{label}.{name}({', '.join(parameters)})")
    return found


def require_modules(package: str, names: Iterable[str]) -> None:
    """Without importing them. A hook on a module that is gone would never run, and nothing would say so."""
    root = Path(require(package, "__file__")).parent.parent
    for name in names:
        path = root.joinpath(*name.split("."))
        if not (path.with_suffix(".py").is_file() or path.is_dir()):
            raise moved(name)


def rebind(function: Callable[..., Any], replacement: Callable[..., Any], package: str) -> None:
    """Replaces a function in every module of a package that has imported it by name."""
    for name, module in list(sys.modules.items()):
        if name.startswith(f"{package}.") and vars(module).get(function.__name__) is function:
            setattr(module, function.__name__, replacement)


def after_import(name: str, hook: Callable[[ModuleType], None]) -> None:
    """Most of a job's processes never import the module, and some could not."""
    if name in sys.modules:
        hook(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, hook))


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, hook: Callable[[ModuleType], None]) -> None:
        self._name, self._hook, self._looking = name, hook, False

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name != self._name or self._looking:
            return None
        self._looking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._looking = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_hook(module: ModuleType) -> None:
                execute(module)
                self._hook(module)

            spec.loader.exec_module = execute_and_hook  # type: ignore[method-assign]
        return spec
