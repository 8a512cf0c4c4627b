"""Make only the slice of a tensor that all its readers take. It sends no more, and saves work and memory."""

from functools import cache

from foreshape.analyses.sharding.layouts import PARTIAL, Layout, axes_in_use
from foreshape.analyses.sharding.routes import route
from foreshape.analyses.sharding.search import Problem
from foreshape.analyses.sharding.sites import Choice, Site
from foreshape.graph import Node


def slice_early(problem: Problem, choices: dict[Node, Choice]) -> dict[str, Layout]:
    """Narrows the choices. Returns the layouts in which to store the weights that were given none."""
    graph, mesh = problem.inference.graph, problem.setting.mesh
    conditions = {each for choice in choices.values() for each in choice.conditions}
    made = {
        name: each for node, choice in choices.items() for name, each in zip(node.outputs, choice.outputs)
    }
    made.update(problem.pins)
    # The layout in which each tensor's readers take it; None where they differ, or it is not theirs to say.
    wanted: dict[str, Layout | None] = dict.fromkeys([*problem.pins, *problem.unsplit])

    def is_slice(old: Layout, new: Layout | None) -> bool:
        found = new and route(old, new, mesh.shape)
        return old == new or bool(found and not found.collectives)

    @cache
    def narrowed(site: Site, old: Choice, homes: tuple[Layout, ...], outputs: tuple[Layout, ...]) -> Choice:
        """An input may change only to a slice of how it is made, since later readers may count on a copy."""
        if not all(map(is_slice, old.outputs, outputs)):
            return old
        held = [(layout,) for layout in old.inputs if layout]
        for new in site.choices(held, site.keeping(old, axes_in_use(outputs)), is_asked=True):
            is_free = all(
                was == now or is_slice(home, now) for home, was, now in zip(homes, old.inputs, new.inputs)
            )
            if new.outputs == outputs and is_free and conditions.issuperset(new.conditions):
                return new
        return old

    for node in reversed(graph.nodes):
        choice = choices.get(node)
        outputs = tuple([wanted.get(name) or mesh.whole for name in node.outputs])
        if outputs != (choice.outputs if choice else (mesh.whole,) * len(outputs)):
            site = problem.site(node)
            homes = tuple([made.get(name, mesh.whole) for name in node.inputs])
            choice = choices[node] = narrowed(site, choice or site.replicated, homes, outputs)
        for name, layout in zip(node.inputs, choice.inputs if choice else [mesh.whole] * len(node.inputs)):
            if layout and wanted.setdefault(name, layout) != layout:
                wanted[name] = None
    return {name: each for name in graph.initializers if (each := wanted.get(name)) and PARTIAL not in each}
