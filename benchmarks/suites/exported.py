"""Exported programs beside FakeTensorProp, with fixed sizes and with symbolic ones."""

import warnings
from collections.abc import Iterator
from statistics import geometric_mean
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch._subclasses import FakeTensorMode
from torch.export import Dim, ExportedProgram
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from torch.utils._pytree import tree_map_only

import foreshape as fs
from benchmarks.architectures import ARCHITECTURES, Architecture
from benchmarks.support import best_cpu_time, print_table
from foreshape.engine.caching import clear_caches
from foreshape.torch.dry.arguments import tensors_by_path

DEPTHS = {"llama": 16, "bert": 12, "t5": 6, "whisper": 4, "resnet": 8}


class Flat(torch.nn.Module):
    """The exporter takes no cache among the outputs."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, given: dict[str, Any]) -> list[torch.Tensor]:
        return [each for _, each in tensors_by_path(self.module(**given))]


def exported(architecture: Architecture, depth: int, is_symbolic: bool) -> ExportedProgram:
    def free_axes(text: str) -> dict[int, Any]:
        return {i: Dim.AUTO for i, size in enumerate(fs.parse_type(text).shape) if not isinstance(size, int)}

    free = tree_map_only(bool, lambda _: None, dict(architecture.inputs))
    return torch.export.export(
        Flat(architecture.build(depth)),
        (architecture.examples(architecture.sizes[0]),),
        dynamic_shapes=(tree_map_only(str, free_axes, free),) if is_symbolic else None,
    )


def run() -> None:
    warnings.simplefilter("ignore")
    print("CPU milliseconds to work out every node of an exported graph, with caches kept and cleared.\n")
    rows = [list(_row(name, is_symbolic)) for is_symbolic in (False, True) for name in DEPTHS]
    means = []
    for kind, sizes in {"fixed": ["fixed"], "symbolic": ["symbolic"], "all": ["fixed", "symbolic"]}.items():
        kept, cleared = (geometric_mean(row[at] for row in rows if row[1] in sizes) for at in (5, 8))
        means.append([f"Geometric mean, {kind}", *[""] * 4, kept, "", "", cleared])
    sides = ["foreshape", "FakeTensorProp", "Times slower"]
    print_table(["Model", "Sizes", "Nodes", *sides, *[f"{each}, cleared" for each in sides]], rows + means)


def _row(name: str, is_symbolic: bool) -> Iterator[Any]:
    program = exported(ARCHITECTURES[name], DEPTHS[name], is_symbolic)
    fakes = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")]
    propagator = FakeTensorProp(program.graph_module, detect_fake_mode(fakes))
    afresh = best_cpu_time(lambda: (clear_caches(), fs.infer(program)))
    ours = best_cpu_time(lambda: fs.infer(program))
    theirs = best_cpu_time(lambda: propagator.propagate_dont_convert_inputs(*fakes), repeats=3)
    theirs_afresh = best_cpu_time(
        lambda: (FakeTensorMode.cache_clear(), propagator.propagate_dont_convert_inputs(*fakes)), repeats=3
    )
    yield from (name, "symbolic" if is_symbolic else "fixed", len(program.graph.nodes))
    yield from (1000 * ours, 1000 * theirs, theirs / ours)
    yield from (1000 * afresh, 1000 * theirs_afresh, theirs_afresh / afresh)
