"""What one PyTorch function did on the tape, kept so that an equal call need not go through C++ again.

Only where gradients are off: a replay tells autograd nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter, itemgetter
from typing import Any, Final, NamedTuple

from foreshape.torch.calls import AtenCall
from foreshape.torch.dry.tape import Site, Source, Storage, Tape
from foreshape.torch.dry.tensors import DryTensor, Form, dry_tensor
from foreshape.types import Tensor

# Within a recipe a tensor is a slot: the arguments come first, then all that the steps make.
_Pick = Callable[[Sequence[int]], Sequence[int]]  # takes some of the slots

_INDEX: Final = attrgetter("_index")
_OWNER: Final = attrgetter("_memory.owner")


class _Result(NamedTuple):
    slot: int
    form: Form | None  # None for an argument that is returned as it is
    holder: int | None  # among the arguments and then the results, an earlier one that shares its storage


class Recipe(NamedTuple):
    steps: Sequence[tuple[AtenCall, _Pick, int]]  # a call, what picks its inputs, and its first output
    made: Sequence[Tensor]
    owners: _Pick  # of all that is made
    valued: Sequence[int]  # the positions in `made` of those with known elements
    literals: Sequence[tuple[int, Source]]  # those in `made` that no step makes, as `torch.tensor` does
    releases: Sequence[tuple[int, int]]  # an owner, and how many of the steps have run by then
    results: Sequence[_Result]
    container: Any  # the type of what holds the results; None for a lone tensor

    def replay(self, tape: Tape, tensors: Sequence[DryTensor], site: Site) -> Any:
        steps, made, pick_owners, valued, literals, releases, results, container = self
        first, done = len(tape.types), len(tape.steps)
        new = range(first, first + len(made))
        slots = (*map(_INDEX, tensors), *new)
        for call, pick, output in steps:
            tape.steps.append((call, pick(slots), first + output, site))
        tape.types += made
        tape.owners += pick_owners((*map(_OWNER, tensors), *new))
        for position in valued:
            tape.note_valued(first + position)
        for position, source in literals:
            tape.sources[first + position] = source
        for owner, after in releases:
            tape.releases[slots[owner]] = done + after
        holders: list[Any] = [*tensors]
        for slot, form, holder in results:
            if form is None:
                holders.append(tensors[slot])
            else:
                memory = (
                    Storage(tape, tape.owners[slots[slot]]) if holder is None else holders[holder]._memory
                )
                holders.append(dry_tensor(form, slots[slot], memory))
        return holders[-1] if container is None else container(holders[len(tensors) :])


def _picker(positions: Sequence[int]) -> _Pick:
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def recipe_of(tape: Tape, tensors: Sequence[DryTensor], first: int, done: int, result: Any) -> Recipe | None:
    """Of a call that began with `first` tensors and `done` steps on the tape. None if it did more."""
    is_lone = type(result) is DryTensor
    results = [result] if is_lone else result
    if not isinstance(results, tuple | list) or not results or any(type(r) is not DryTensor for r in results):
        return None
    count, new = len(tensors), range(first, len(tape.types))
    slots = {each._index: i for i, each in enumerate(tensors)} | {
        index: count + index - first for index in new
    }
    owners = {each._memory.owner: i for i, each in enumerate(tensors)} | {
        index: slots[index] for index in new
    }
    steps = tape.steps[done:]
    literals = [(index - first, tape.sources[index]) for index in new if index in tape.sources]
    kept = {each._memory.owner for each in results}
    passing = [index for index in new if tape.owners[index] == index and index not in kept]
    if (
        any(tape.types[first + i].value is None for i, _ in literals)
        or any(site.is_read or not slots.keys() >= {*inputs} for _, inputs, _, site in steps)
        or not tape.writes.keys().isdisjoint(range(done, len(tape.steps)))
        or not all(index in tape.releases for index in passing)
        or not all(each._index in slots for each in results)
    ):
        return None
    same = {id(each): i for i, each in enumerate(tensors)}
    storages = [each._memory for each in (*tensors, *results)]
    made = tape.types[first:]
    return Recipe(
        [(call, _picker([slots[i] for i in inputs]), output - first) for call, inputs, output, _ in steps],
        made,
        _picker([owners[tape.owners[index]] for index in new]),
        [i for i, each in enumerate(made) if each.value is not None or each.span is not None],
        literals,
        [(slots[index], tape.releases[index] - done) for index in passing],
        [
            _Result(same[id(each)], None, None)
            if id(each) in same
            else _Result(
                slots[each._index], each._form, h if (h := storages.index(each._memory)) < i else None
            )
            for i, each in enumerate(results, count)
        ],
        None if is_lone else type(result),
    )
