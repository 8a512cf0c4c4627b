"""Tell the steps that only built the weights. The graph leaves them out: there, weights are constants."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from foreshape.torch.dry.tape import Tape


def building_steps(tape: Tape, weights: Collection[int], built_by: int, results: Iterable[int]) -> set[int]:
    """Those that fill a weight's memory before anything reads it, and those that serve only them."""
    if not built_by and all(each in tape.sources for each in weights):
        return set()
    owners = tape.owners
    first_use = _first_uses(tape, {owners[each] for each in weights})
    needed = {owners[each] for each in results}  # the storages that a step which stays reads
    feeding: set[int] = set()  # those that a building step reads
    viewed: set[int] = set()  # the tensors that a step which stays reads
    found = set()
    for position in reversed(range(len(tape.steps))):
        call, inputs, first, site = tape.steps[position]
        if site.layer is None and not site.is_backward:
            outputs = range(first, first + call.output_count)
            touched = {*[owners[each] for each in outputs], *tape.writes.get(position, ())}
            if touched and all(position < first_use.get(owner, 0) for owner in touched):
                is_view = position not in tape.writes and touched.isdisjoint(outputs)
                is_building = not is_view or not any(
                    each in viewed and each not in weights for each in outputs
                )
            else:
                is_spent = all(tape.releases.get(each, built_by + 1) <= built_by for each in touched)
                is_spare = (position < built_by and is_spent) or (touched and touched <= feeding)
                is_building = bool(is_spare) and needed.isdisjoint(touched)
            if is_building:
                found.add(position)
                feeding.update([owners[each] for each in inputs])
                continue
        viewed.update(inputs)
        needed.update([owners[each] for each in inputs])
    return found


def _first_uses(tape: Tape, storages: set[int]) -> dict[int, int]:
    """For each storage, the first step that reads it into another."""
    found = dict.fromkeys(storages, len(tape.steps))
    owners, unread = tape.owners, set(storages)
    for position, (call, inputs, first, _) in enumerate(tape.steps):
        for each in inputs:
            owner = owners[each]
            is_in_place = owner in tape.writes.get(position, ()) or (
                call.output_count and owners[first] == owner
            )
            if owner in unread and not is_in_place:
                found[owner] = position
                unread.remove(owner)
    return found
