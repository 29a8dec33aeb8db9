"""A model of like layers, sealed as an engine's plugin seals it."""

from torch import nn

from tests.seal.helpers import process_in_turn
from tests.verify import engine
from weighbridge.checker import Hints


def stack_of(modules):
    return engine.module(layers=nn.ModuleList(engine.module(proj=one) for one in modules))


def post_process(model, steps, hints=Hints):
    todo, modules = list(steps), [one for layer in model.layers for one in layer.children()]
    process_in_turn(model, modules, lambda module: todo.pop(0)(module), hints)
