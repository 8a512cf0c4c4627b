"""Which operators are views, which inputs they read and write, and which make the host wait on CUDA."""

from collections.abc import Callable, Sequence
from typing import Any, Final

from torch import Tag

from foreshape.analyses.cost.conventions import Outputs
from foreshape.analyses.schedule import HOST, Traits
from foreshape.analyses.schedule.traits import SIZED_BY_DATA
from foreshape.rules.strides import strides_of, view_strides
from foreshape.torch.calls import AtenCall
from foreshape.torch.costs.names import family_of, table
from foreshape.types import Tensor

_FIRST: Final = {0: 0}
_MASKS: Final = ("bool", "uint8")


def _if_viewable(x: Tensor, *_: Any, results: Outputs) -> dict[int, int]:
    return _FIRST if view_strides(x, results[0].dims)[1] is True else {}


def _if_unchanged(signature: Sequence[str]) -> Callable[..., dict[int, int]]:
    def aliases(x: Tensor, *rest: Any, results: Outputs, **keywords: Any) -> dict[int, int]:
        made, is_forced = results[0], {**dict(zip(signature[1:], rest)), **keywords}.get("copy")
        is_same = (x.dtype, x.device, strides_of(x)) == (made.dtype, made.device, strides_of(made))
        return _FIRST if is_same and not is_forced else {}

    return aliases


def _unless_dropping(x: Tensor, share: float, is_training: bool) -> dict[int, int]:
    return {} if is_training and share else _FIRST


def _if_masked(x: Tensor, indices: Sequence[Tensor | None], *rest: Any) -> str:
    """One mask and one number from the CPU make a masked fill, which counts nothing."""
    given = [each for each in indices if each is not None]
    masks = [each for each in given if each.dtype in _MASKS and each.device == x.device]
    is_fill = rest and len(given) == 1 and rest[0].count == 1 and rest[0].device is None and not rest[1]
    return "a mask is turned into indices, whose number is data" if masks and not is_fill else ""


def _if_unsized(*arguments: Any, output_size: Any = None) -> str:
    is_counted = type(arguments[-1]) is Tensor or type(arguments[1]) is Tensor
    return SIZED_BY_DATA if is_counted and output_size is None else ""


_ALIASES: Final[dict[str, Any]] = table(
    {
        "reshape reshape_as ravel flatten": _if_viewable,
        "dropout feature_dropout alpha_dropout feature_alpha_dropout": _unless_dropping,
    }
)
_CONVERTING: Final = ("to", "type_as", "contiguous")
_UNREAD: Final = table(
    {
        """empty_like zeros_like ones_like full_like rand_like randn_like randint_like new_empty new_zeros
        new_ones new_full new_empty_strided sym_size size sym_stride stride sym_numel numel sym_storage_offset
        copy fill zero uniform exponential random""": (0,),
        "is_contiguous sym_is_contiguous": (0,),
        "type_as expand_as view_as reshape_as": (1,),
        "is_same_size": (0, 1),
    }
)
_PICKING: Final = table({"embedding index_select gather take take_along_dim index _unsafe_index": (0,)})
_COPIED: Final = table({"_to_copy to type_as": (0,), "copy": (1,)})
_READING: Final = table({"_local_scalar_dense item is_nonzero": (0,)})
_ON_HOST: Final = table(
    {
        """_local_scalar_dense item is_nonzero sym_size size sym_stride stride sym_numel numel
        sym_storage_offset is_same_size is_contiguous sym_is_contiguous sym_constrain_range
        _assert_scalar sym_constrain_range_for_size _pin_memory""": HOST
    }
)
_SYNCS: Final[dict[str, Any]] = table(
    {
        """nonzero argwhere nonzero_numpy masked_select _unique _unique2 unique_dim unique_consecutive
        bincount""": SIZED_BY_DATA,
        "where": lambda *arguments: SIZED_BY_DATA if len(arguments) == 1 else "",
        "one_hot": lambda _, classes: SIZED_BY_DATA if classes == -1 else "",
        "repeat_interleave": _if_unsized,
        "index index_put _index_put_impl": _if_masked,
        "equal allclose": "its result is a Python value",
        """_linalg_check_errors linalg_inv inverse linalg_cholesky linalg_solve _linalg_svd linalg_svd
        _linalg_eigh linalg_eigh linalg_eig linalg_lu_factor""": "it checks the solver's status on the host",
    }
)


def traits_of(call: AtenCall) -> Traits:
    family, names = family_of(call.name), call.signature.names
    is_collective = call.name.startswith(("c10d::", "_c10d_functional::"))
    return Traits(
        aliases=_if_unchanged(names) if family in _CONVERTING else _ALIASES.get(family) or _declared(call),
        device=_ON_HOST.get(family),
        stream="collective" if is_collective else "pinned" if family == "_pin_memory" else None,
        host_inputs=_READING.get(family),
        unread=(1,) if call.name == "aten::to.other" else _UNREAD.get(family),
        picked=_PICKING.get(family),
        written=() if Tag.inplace_view in call.overload.tags else call.signature.aliasing.written,
        sync=_SYNCS.get(family, "" if family else None),
        copied=_COPIED.get(family),
        is_blocking=not {**dict(zip(names, call.template[0])), **call.template[1]}.get("non_blocking"),
    )


def _declared(call: AtenCall) -> dict[int, int]:
    """By its schema. One return may be a whole list of views."""
    sources = call.signature.aliasing.outputs
    sources = sources * call.output_count if len(sources) == 1 else sources
    return {output: source for output, source in enumerate(sources) if source is not None}
