"""The device of each tensor and the stream of each operator, with every copy and every forced sync."""

from foreshape.analyses.placement.placing import place
from foreshape.analyses.placement.plan import Blocker, Copy, Placed, Placement, Sync

__all__ = ["Blocker", "Copy", "Placed", "Placement", "Sync", "place"]
