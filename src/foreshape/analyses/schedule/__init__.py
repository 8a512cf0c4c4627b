"""An inferred graph as one list of steps, with what each step does. Cost, placement and sharding read it."""

from foreshape.analyses.schedule.amounts import UNCOUNTED, bytes_of, elements_of
from foreshape.analyses.schedule.repeats import Repeat
from foreshape.analyses.schedule.traits import HOST, Dialect, Entry, Flops, Step, Traits
from foreshape.analyses.schedule.unrolling import Schedule

__all__ = [
    "HOST", "UNCOUNTED", "Dialect", "Entry", "Flops", "Repeat", "Schedule", "Step", "Traits", "bytes_of",
    "elements_of",
]  # fmt: skip
