"""The part of a result that spreads a run over a mesh of devices."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from foreshape.engine.inference import Inference

if TYPE_CHECKING:
    from foreshape.api.sharding_plans import Plan


class Sharding:
    """A base of `Result`."""

    inference: Inference

    def shard(
        self,
        mesh: Mapping[str, int] | None = None,
        splits: Mapping[str, Any] | None = None,
        *,
        at: Mapping[str, int] | None = None,
        uneven: str = "dtensor",
    ) -> Plan:
        """The plan that sends the fewest bytes found, given how a few inputs and weights lie.

        `mesh` is as {"dp": 2, "tp": 4}, and `splits` as {"*.up_proj.weight": "B,S(0)"}. Outputs are whole
        unless `splits` says otherwise. `at` gives the sizes at which to compare plans, whose figures stay
        formulas. `uneven` is "dtensor" or "balanced". Without a mesh, an ONNX model's annotations are read.
        """
        from foreshape.api.sharding_plans import make_plan

        return make_plan(self.inference, mesh, {} if splits is None else splits, at or {}, uneven)
