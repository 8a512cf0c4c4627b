"""The table by layer that `foreshape infer` shows for a PyTorch module."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Final

from foreshape.cli import records
from foreshape.cli.output import counted, say, table

if TYPE_CHECKING:
    from foreshape.analyses.layers import Layer
    from foreshape.engine.inference import Inference

DEFAULT_DEPTH: Final = 3
MAX_OUTPUTS: Final = 2  # shown for one layer


def show_layers(inference: Inference, depth: int = DEFAULT_DEPTH) -> None:
    """Prints nothing for a model that has no layers."""
    from foreshape.analyses.layers import layers, totals

    found = layers(inference)
    if not found:
        return
    rows = [_row(layer) for layer in found if layer.depth <= depth]
    table(rows, title="Layers", header=["Layer", "Type", "Output", "Parameters"], right=[3])
    total = totals(inference)
    hidden = len(found) - len(rows)
    more = f" {counted(hidden, 'deeper layer')} not shown: see --depth." if hidden else ""
    say(f"{counted(total.parameters, 'parameter')}, {total.trainable:,} trainable.{more}")


def _row(layer: Layer) -> list[str]:
    outputs = [*map(str, layer.outputs[:MAX_OUTPUTS]), *["..."] * (len(layer.outputs) > MAX_OUTPUTS)]
    kind = layer.kind + (f", {layer.calls} calls" if layer.calls > 1 else "")
    name = "  " * layer.depth + (layer.path or "(model)")
    return [name, kind, ", ".join(outputs), f"{layer.parameters:,}" if layer.parameters else "-"]


def layer_records(inference: Inference) -> dict[str, Any]:
    """The keys that --json gains for a model that has layers."""
    from foreshape.analyses.layers import layers, totals

    found = [
        {**layer._asdict(), "outputs": [records.of_type(each) for each in layer.outputs]}
        for layer in layers(inference)
    ]
    return {"layers": found, **totals(inference)._asdict()} if found else {}
