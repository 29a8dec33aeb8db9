"""What the seal's benchmarks share. It is not in `checker_common`, which must import under a release with no seal."""

from benchmarks.checker_common import seconds
from weighbridge.checker import Hints
from weighbridge.checker.model.seal import hooks
from weighbridge.checker.report import TARGET


def sealed_in_turn(model, modules, step):
    """The seconds that an engine's plugin adds, which seals a module whenever the engine post-processes it."""
    own = []

    class Method:
        def process_weights_after_loading(self, module):
            own.append(seconds(lambda: step(module)))

    def load():
        hooks.follow(model, TARGET, Hints)
        hooks.note_load(model)
        for one in modules:
            one.quant_method.process_weights_after_loading(one)

    for module in modules:
        module.quant_method = Method()
    return seconds(load) - sum(own)
