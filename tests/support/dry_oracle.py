"""Hold symbolic dry runs of op_db's samples against real runs at other sizes, 0 and 1 among them.

For all of op_db, run `python tests/support/dry_oracle.py`.
"""

import itertools
import random
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import foreshape as fs
from foreshape.dims import is_exact, substitute, substitute_in

MAX_SAMPLES = 4  # of one operator


def verdicts(info: Any, backward: bool, seed: int = 0) -> Iterator[str]:
    """For each sample: "formulas", "guarded", "stopped: ..." or "WRONG: ..."."""
    torch.manual_seed(seed)
    samples = list(itertools.islice(info.sample_inputs("cpu", torch.float32), 40))
    for sample in random.Random(seed).sample(samples, min(len(samples), MAX_SAMPLES)):
        yield from _verdict(info, sample, backward)


def _verdict(info: Any, sample: Any, backward: bool) -> Iterator[str]:
    leaves, spec = tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [i for i, each in enumerate(leaves) if torch.is_tensor(each) and each.dtype == torch.float32]
    if not places or any(leaves[i].layout != torch.strided for i in places):
        return

    def code(*tensors: torch.Tensor) -> list[torch.Tensor]:
        tensors = tuple(each.clone().detach().requires_grad_(backward) for each in tensors)
        given = dict(enumerate(leaves)) | dict(zip(places, tensors))
        first, args, kwargs = tree_unflatten(list(given.values()), spec)
        outputs = [each for each in tree_leaves(info.op(first, *args, **kwargs)) if torch.is_tensor(each)]
        if backward:
            sum(each.sum() for each in outputs if each.requires_grad).backward()
        return outputs + [each.grad for each in tensors if each.grad is not None]

    # Equal sizes share a name, so that the operator's checks can hold as they vary.
    shapes = [[f"n{size}" if size > 1 else size for size in leaves[i].shape] for i in places]
    hints = {size: int(size[1:]) for shape in shapes for size in shape if isinstance(size, str)}

    def real(sizes: dict[str, int]) -> list[Any] | None:
        try:
            made = code(*[torch.rand([sizes.get(size, size) for size in shape]) for shape in shapes])
        except Exception:
            return None
        return [(str(each.dtype).removeprefix("torch."), list(each.shape)) for each in made]

    if real(hints) is None:
        return
    try:
        result = fs.infer(code, inputs=[fs.Tensor("float32", shape) for shape in shapes], hints=hints)
    except fs.ForeshapeError as error:
        yield f"stopped: {error}"
        return
    guards, needs = ([each.condition for each in group] for group in (result.guards, result.requirements))
    guards += [each.condition for each in result.assumptions if each.condition is not None]
    for sizes in [hints, *[{**hints, name: n} for name in hints for n in (0, 1, hints[name] + 3)]]:
        if not all(substitute_in(each, sizes) is True for each in guards) or (found := real(sizes)) is None:
            continue
        if 0 not in sizes.values() and not all(substitute_in(each, sizes) for each in needs):
            yield f"WRONG: it runs at {sizes}, though {needs} is required, for {shapes}"
            return
        if all(substitute_in(each, sizes) for each in needs) and not _agrees(result.outputs, found, sizes):
            yield f"WRONG: {result.outputs} at {sizes} is {found}, for {shapes}"
            return
    yield "guarded" if result.guards else "formulas"


def _agrees(outputs: Any, found: list[Any], sizes: dict[str, int]) -> bool:
    return len(outputs) == len(found) and all(
        (output.dtype, output.rank) == (dtype, len(shape))
        and all(not is_exact(size) or substitute(size, sizes) == n for size, n in zip(output.shape, shape))
        for output, (dtype, shape) in zip(outputs, found)
    )


def _report(position: int) -> Counter[str]:
    info, counts = op_db[position], Counter[str]()
    for is_backward in (False, True)[: 1 + info.supports_autograd]:
        found = list(verdicts(info, is_backward))
        counts.update(verdict.partition(":")[0] for verdict in found)
        for verdict in [verdict for verdict in found if ":" in verdict][:1]:
            print(info.full_name, "backward" * is_backward, " ".join(verdict.split())[:260], flush=True)
    return counts


if __name__ == "__main__":
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    fs.infer(lambda x: x + 1, inputs=["float32[n]"])  # so that every child starts with the rules loaded
    total, pool = Counter[str](), ProcessPoolExecutor(1, get_context("fork"))
    for i, each in enumerate(op_db):
        if torch.float32 in each.supported_dtypes("cpu") and each.name in (sys.argv[1:] or [each.name]):
            try:
                total += pool.submit(_report, i).result()
            except BrokenProcessPool:  # some real kernels do not survive sizes that they never checked
                print(each.full_name, "crashed")
                pool = ProcessPoolExecutor(1, get_context("fork"))
    print(total)
