"""A model of like layers, sealed as an engine's plugin seals it."""

from torch import nn

from tests.verify import engine
from weighbridge.checker import Hints
from weighbridge.checker.model.seal import hooks
from weighbridge.checker.report import TARGET


def stack_of(modules):
    return engine.module(layers=nn.ModuleList(engine.module(proj=one) for one in modules))


def post_process(model, steps, hints=Hints):
    """As an engine with the plugin does after a load."""

    class Method:
        def process_weights_after_loading(self, module):
            todo.pop(0)(module)

    todo, modules = list(steps), [one for layer in model.layers for one in layer.children()]
    for module in modules:
        module.quant_method = Method()
    hooks.follow(model, TARGET, hints)
    hooks.note_load(model)
    for module in modules:
        module.quant_method.process_weights_after_loading(module)
