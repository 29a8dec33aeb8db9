"""Each engine's scheduler: which requests run in the next step."""

from tensor_cast.simulation.compiled import FOLDER

__path__.insert(0, str(FOLDER / "schedulers"))

from tensor_cast.simulation.schedulers.base import Scheduler, SchedulerConfig
from tensor_cast.simulation.schedulers.sglang import SGLangScheduler
from tensor_cast.simulation.schedulers.trtllm import TrtLlmScheduler
from tensor_cast.simulation.schedulers.vllm import VllmScheduler

SCHEDULERS: dict[str, type[Scheduler]] = {"sglang": SGLangScheduler, "vllm": VllmScheduler, "trtllm": TrtLlmScheduler}

__all__ = ["SCHEDULERS", "Scheduler", "SchedulerConfig"]
