"""An attached engine on a thread of the caller's process, which holds exactly the tensors that it was last sent."""

import threading

from torch import nn

from weighbridge.agent import attach


def holding(tensors):
    model = nn.Module()
    for name, tensor in tensors.items():
        *path, leaf = name.split(".")
        module = model
        for step in path:
            if step not in module._modules:
                module.add_module(step, nn.Module())
            module = module._modules[step]
        module.register_parameter(leaf, nn.Parameter(tensor.clone(), requires_grad=False))
    return model


class PlainEngine:
    """It attaches at its first update. `must` and `send` are as a real server's."""

    def __init__(self, name, checkpoint="", address=None):
        self.name, self.checkpoint, self._address, self._agent = name, checkpoint, address, None
        self._turn, self._stopped = threading.Lock(), threading.Event()

    def must(self, route):
        """It serves no requests, so there is nothing to pause or flush."""

    def send(self, *buckets, weight_version="", **_):
        tensors = {name: tensor for bucket in buckets for name, tensor in bucket.items()}
        if self._agent is None:
            self._model = holding(tensors)
            self._agent = attach(self._model, self.name, self._address, labels={"server": self.name})
            self._thread = threading.Thread(target=self._serve, daemon=True)
            self._thread.start()
        with self._turn, self._agent.updating(weight_version):
            self._model.load_state_dict(tensors)

    def wait_until_attached(self):
        self._agent.wait_until_attached(60)

    def _serve(self):
        while not self._stopped.wait(0.01):
            with self._turn:
                self._agent.poll()

    def stop(self):
        if not self._stopped.is_set():
            self._stopped.set()
            self._thread.join()
            self._agent.close()
