"""What one PyTorch function did on the tape, kept so that an equal call need not go through C++ again.

Only where gradients are off: a replay tells autograd nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from foreshape.torch.calls import AtenCall
from foreshape.torch.dry.tape import Site, Storage, Tape
from foreshape.torch.dry.tensors import DryTensor, Form, dry_tensor
from foreshape.types import Tensor

# Within a recipe a tensor is a slot: the arguments come first, then all that the steps make.


class _Result(NamedTuple):
    slot: int
    form: Form | None  # None for an argument that is returned as it is
    owner: int  # the slot of the first holder of its storage, or of an argument that shares it


class Recipe(NamedTuple):
    steps: Sequence[tuple[AtenCall, Sequence[int], int]]  # a call, its inputs and its first output
    made: Sequence[tuple[Tensor, int]]  # the type of each, and its owner
    releases: Sequence[tuple[int, int]]  # an owner, and how many of the steps have run by then
    results: Sequence[_Result]
    container: Any  # the type of what holds the results; None for a lone tensor

    def replay(self, tape: Tape, tensors: Sequence[DryTensor], site: Site) -> Any:
        count, first, done = len(tensors), len(tape.types), len(tape.steps)
        slots = [each._index for each in tensors]
        slots += range(first, first + len(self.made))
        for call, inputs, output in self.steps:
            tape.steps.append((call, [slots[i] for i in inputs], first + output, site))
        for held, owner in self.made:
            tape.add(held, tensors[owner]._memory.owner if owner < count else slots[owner])
        for owner, after in self.releases:
            tape.releases[slots[owner]] = done + after
        storages: dict[int, Storage] = {}
        results = []
        for slot, form, owner in self.results:
            if form is None:
                results.append(tensors[slot])
                continue
            if owner < count:
                memory = tensors[owner]._memory
            elif (memory := storages.get(owner)) is None:  # type: ignore[assignment]
                memory = storages[owner] = Storage(tape, slots[owner])
            results.append(dry_tensor(form, slots[slot], memory))
        return results[0] if self.container is None else self.container(results)


def recipe_of(tape: Tape, tensors: Sequence[DryTensor], first: int, done: int, result: Any) -> Recipe | None:
    """Of a call that began with `first` tensors and `done` steps on the tape. None if it did anything more."""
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
    kept = {each._memory.owner for each in results}
    passing = [index for index in new if tape.owners[index] == index and index not in kept]
    if (
        len(new) != sum(call.output_count for call, *_ in steps)
        or any(site.is_read or not slots.keys() >= {*inputs} for _, inputs, _, site in steps)
        or not tape.writes.keys().isdisjoint(range(done, len(tape.steps)))
        or not all(index in tape.releases for index in passing)
        or not all(each._index in slots for each in results)
    ):
        return None
    same = {id(each): i for i, each in enumerate(tensors)}
    return Recipe(
        [(call, [slots[i] for i in inputs], output - first) for call, inputs, output, _ in steps],
        [(tape.types[index], owners[tape.owners[index]]) for index in new],
        [(slots[index], tape.releases[index] - done) for index in passing],
        [
            _Result(same[id(each)], None, 0)
            if id(each) in same
            else _Result(slots[each._index], each._form, owners[each._memory.owner])
            for each in results
        ],
        None if is_lone else type(result),
    )
