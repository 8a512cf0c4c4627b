"""A tensor with no data, and the cheap way to make one."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, Any, Final, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from foreshape.errors import UsageError
from foreshape.rules.strides import strides_of
from foreshape.torch.dry.devices import stand_in
from foreshape.torch.dry.symbols import to_torch
from foreshape.torch.dtypes import TORCH_DTYPE_OF
from foreshape.types import Tensor

if TYPE_CHECKING:
    from foreshape.torch.dry.tape import Storage

_make_subclass: Final = torch.Tensor._make_subclass
_excluding: Final = torch._C._ExcludeDispatchKeyGuard
_AUTOGRAD: Final = torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView).add(
    torch._C.DispatchKey.AutogradCPU
)
_set_data: Final = torch._C.TensorBase.data.__set__  # type: ignore[attr-defined]


class Form(NamedTuple):
    """What tensors of one layout share."""

    blank: torch.Tensor  # with symbolic sizes, a copy of this costs a fiftieth of a new one
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class DryTensor(torch.Tensor):
    """It answers the commonest questions itself, which spares a trip through C++ and the modes."""

    __slots__ = ("_form", "_index", "_memory")
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    _form: Form
    _index: int  # of its present value on the tape
    _memory: Storage

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self._form.shape

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self._form.dtype

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._form.device

    @property
    def is_cuda(self) -> bool:  # type: ignore[override]
        return self._form.device.type == "cuda"

    @property
    def is_cpu(self) -> bool:  # type: ignore[override]
        return self._form.device.type == "cpu"

    @property
    def is_meta(self) -> bool:  # type: ignore[override]
        return self._form.device.type == "meta"

    def get_device(self) -> int:
        return -1 if self._form.device.index is None else self._form.device.index

    def size(self, dim: int | None = None) -> Any:
        return self._form.shape if dim is None else self._form.shape[dim]

    def dim(self) -> int:
        return len(self._form.shape)

    ndim = property(dim)

    def become(self, other: DryTensor) -> None:
        """What `self.data = other` does."""
        with torch._C._DisableTorchDispatch():
            _set_data(self, other)
        self._form, self._index, self._memory = other._form, other._index, other._memory

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        twin = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        twin.__dict__.update(self.__dict__)
        return twin

    def __reduce_ex__(self, protocol: object) -> Any:
        raise UsageError(f"{self} holds no data, so it cannot be saved")

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        held = self._memory.tape.types[self._index]
        return f"DryTensor({held}{f', device={held.device!r}' if held.device else ''})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Outside a dry run. A mask or a table that some cache has kept must still serve real code."""
        if func is torch.ops.aten.detach.default:
            return dry_tensor(args[0]._form, args[0]._index, args[0]._memory)

        def real(tensor: DryTensor) -> torch.Tensor:
            data = None if func._schema.is_mutable else tensor._memory.tape.data_of(tensor._index)
            if not isinstance(data, torch.Tensor):
                raise UsageError(f"{tensor} holds no data; use it inside `with dry_run():`, or in `fs.infer`")
            return data

        args, kwargs = tree_map_only(DryTensor, real, (args, kwargs or {}))
        return func(*args, **kwargs)


def dry_tensor(form: Form, index: int, memory: Storage) -> DryTensor:
    with _excluding(_AUTOGRAD):  # or it would share the blank's version counter
        new = _make_subclass(DryTensor, form.blank)
    new._form, new._index, new._memory = form, index, memory
    return new


@lru_cache(4096)
def form_of(held: Tensor) -> Form:
    return _form(held.dtype, held.dims, strides_of(held), held.device)


@lru_cache(4096)
def _form(name: str, shape: Any, strides: Any, device: str | None) -> Form:
    sizes, dtype = [*map(to_torch, shape)], TORCH_DTYPE_OF[name]
    with torch.inference_mode(False), torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        wrapper = torch.Tensor._make_wrapper_subclass(
            DryTensor, sizes, [*map(to_torch, strides)], dtype=dtype, device=stand_in(device)
        )
        blank = _make_subclass(torch.Tensor, wrapper)
    return Form(blank, torch.Size(sizes), dtype, torch.device(device or "cpu"))
