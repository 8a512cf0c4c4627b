"""The arithmetic and the memory traffic of one step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from foreshape.analyses.schedule import UNCOUNTED, Flops, Step, bytes_of, elements_of
from foreshape.axes import AxisMap, Label, Term
from foreshape.dims import Dim, Expr, product, total
from foreshape.errors import ShapeError, Undecided
from foreshape.types import Tensor


class Work(NamedTuple):
    flops: Dim
    other_flops: Dim
    moved_bytes: Dim


def work_of(step: Step) -> Work:
    products, other = _flops(step) or (UNCOUNTED, UNCOUNTED)
    return Work(products, other, _moved_bytes(step))


def is_view(step: Step) -> bool:
    """Whether it only gives new names to memory."""
    made = sum(each is not None for each in step.outputs)
    return len(step.aliases) >= made > 0 and not step.positions("written") and not _states_arithmetic(step)


def _states_arithmetic(step: Step) -> bool:
    """A user's operator that gives FLOPs and aliases works in place."""
    return getattr(step.call.operator, "flops", None) not in (None, 0)


def _flops(step: Step) -> Flops | None:
    if is_view(step):
        return Flops()
    if step.traits.flops is None:
        return _from_axes(step)
    stated = step.ask("flops")
    pair: Any = stated if isinstance(stated, tuple) else (stated, 0)
    if stated is not None and (len(pair) != 2 or not all(isinstance(each, int | Expr) for each in pair)):
        raise step.misstated("flops", "a whole number, a formula, or a pair of them", stated)
    return None if stated is None else Flops(*pair)


def _from_axes(step: Step) -> Flops | None:
    axes = step.ask("axes")
    inputs, outputs = (
        [each for each in side if isinstance(each, Tensor)] for side in (step.inputs, step.outputs)
    )
    try:
        return axes and flops_of_map(axes, inputs, outputs)
    except (Undecided, ShapeError):
        return None


def flops_of_map(axes: AxisMap, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Flops:
    """Inputs are taken in pairs from the left. A pair that shares a label which then goes is a product."""
    terms = [_labels(term) for term in axes.inputs]
    if not any(sum(label in term for term in terms) > 1 for label in axes.reduced):
        # A reduction reads more than it writes, and anything else the other way about.
        return Flops(other=(inputs if axes.reduced else outputs)[0].count)
    sizes = _sizes(axes, inputs, outputs)
    kept = set().union(*map(_labels, axes.outputs))
    products: Dim = 0
    other: Dim = 0
    running = terms[0]
    for position, term in enumerate(terms[1:], 2):
        needed = kept.union(*terms[position:])
        summed = (running & term) - needed
        running = (running | term) & needed
        if summed:
            products += 2 * product(sizes[label] for label in running | summed)
        else:
            other += product(sizes[label] for label in running)
    return Flops(products, other)


def _sizes(axes: AxisMap, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> dict[Label, Dim]:
    """The outputs count too, since an attribute may be all that gives the size of a factor."""
    both = axes._replace(inputs=axes.inputs + axes.outputs)
    return both.sizes([each.dims for each in (*inputs, *outputs)])


def _labels(term: Term) -> set[Label]:
    return {label for axis in term for label in (axis if type(axis) is tuple else (axis,))}


def _moved_bytes(step: Step) -> Dim:
    """Each input is read once and each output written once, as if a cache held all that is reused."""
    if step.traits.is_link or is_view(step):
        return 0
    unread, picked, written = step.positions("unread"), step.positions("picked"), step.positions("written")
    made = [each for i, each in enumerate(step.outputs) if step.aliases.get(i) not in written]
    moved = [*map(bytes_of, made), *[bytes_of(step.inputs[i]) for i in written]]
    for position, each in enumerate(step.inputs):
        if position in picked and isinstance(each, Tensor) and isinstance(step.outputs[0], Tensor):
            moved.append(bytes_of(Tensor(each.dtype, unranked_count=elements_of(step.outputs[0]))))
        elif position not in unread:
            moved.append(bytes_of(each))
    return total(moved)
