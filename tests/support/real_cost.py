"""What PyTorch code really costs on the CPU."""

import gc
from collections.abc import Callable, Iterable

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode


class _Meter(TorchDispatchMode):
    """After each operator, adds up the storages that are still alive."""

    def __init__(self, held: Iterable[object]) -> None:
        super().__init__()
        self.alive: dict[StorageWeakRef, int] = {}
        self.peak = 0
        self.note(held)

    def note(self, tensors: Iterable[object]) -> None:
        self.alive = {storage: size for storage, size in self.alive.items() if not storage.expired()}
        for each in tensors:
            if isinstance(each, torch.Tensor):
                self.alive[StorageWeakRef(each.untyped_storage())] = each.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self.alive.values()))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.note(tree_leaves(result))
        return result


def real_peak(run: Callable[[], object], *held: object) -> int:
    """The most bytes of tensors that are alive at once. `held` are those that exist beforehand."""
    gc.collect()
    with _Meter(tree_leaves(held)) as meter:
        run()
    return meter.peak


def real_flops(run: Callable[[], object]) -> int:
    """FlopCounterMode takes the CPU's fused attention for nothing, so the math back end runs instead."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        run()
    return counter.get_total_flops()


def inference_peak(module: torch.nn.Module, *inputs: torch.Tensor) -> int:
    with torch.no_grad():
        return real_peak(lambda: module(*inputs), [*module.parameters(), *module.buffers()], inputs)


def training_peak(module: torch.nn.Module, *inputs: torch.Tensor) -> int:
    """Of the second step with AdamW, on the sum of the first output."""
    optimizer = torch.optim.AdamW(module.parameters())

    def step() -> None:
        tree_leaves(module(*inputs))[0].sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    module.train()
    step()
    return real_peak(step, [*module.parameters(), *module.buffers()], inputs, [*optimizer.state.values()])
