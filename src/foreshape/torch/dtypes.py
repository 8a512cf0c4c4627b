"""PyTorch's dtypes, by our names."""

from typing import Final

import torch

from foreshape.types import DTYPES, FLOATS

TORCH_DTYPE_OF: Final[dict[str, torch.dtype]] = {
    name: dtype for name in sorted(DTYPES) if isinstance(dtype := getattr(torch, name, None), torch.dtype)
}
DTYPE_OF: Final[dict[torch.dtype, str]] = {dtype: name for name, dtype in TORCH_DTYPE_OF.items()}

REAL_PART: Final = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}
INEXACT: Final = FLOATS | frozenset(REAL_PART)


def default_float() -> str:
    return DTYPE_OF[torch.get_default_dtype()]


def dtype_or(given: torch.dtype | None, otherwise: str) -> str:
    """An operator's `dtype` argument, where it has one."""
    return otherwise if given is None else DTYPE_OF[given]
