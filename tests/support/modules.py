"""Small PyTorch modules, and a record of what real runs of them do."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from foreshape.dims import substitute


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    def forward(self, x: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        batch, seq, width = x.shape
        q, k, v = self.qkv(self.norm(x)).view(batch, seq, 3, 2, width // 2).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, mask)
        x = x + mixed.transpose(1, 2).reshape(batch, seq, width)
        return x + self.mlp(x)


class Encoder(nn.Module):
    """It reads its mask, as those of transformers do."""

    def __init__(self, width: int = 8, depth: int = 2) -> None:
        super().__init__()
        self.embed = nn.Embedding(50, width)
        self.positions = nn.Embedding(512, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Linear(width, 50, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("scale", torch.ones(width))

    def forward(self, ids: torch.Tensor, attention_mask: torch.Tensor | None = None) -> dict[str, Any]:
        is_padded = attention_mask is not None and not attention_mask.all()
        mask = attention_mask.bool()[:, None, None] if is_padded else None
        x = self.embed(ids) * self.scale + self.positions(torch.arange(ids.shape[1], device=ids.device))
        for block in self.blocks:
            x = block(x, mask)
        return {"logits": self.head(x), "first": x[:, 0]}


def convnet() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 4, 3, stride=2, padding=1),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Upsample(scale_factor=2),
        nn.Flatten(2),
    )


def described(found: Any) -> list[tuple[str, tuple[int, ...]]]:
    """The dtypes and shapes of the tensors in a nest."""
    tensors = [each for each in tree_leaves(found) if isinstance(each, torch.Tensor)]
    return [(str(each.dtype).removeprefix("torch."), tuple(each.shape)) for each in tensors]


def claimed(types: Any, sizes: Mapping[str, int] | None = None) -> list[tuple[str, tuple[int, ...]]]:
    return [(each.dtype, tuple(substitute(size, sizes or {}) for size in each.shape)) for each in types]


class RealRun(TorchDispatchMode):
    """Each operator that really runs, with its outputs; and the most bytes that its tensors held at once."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[str, list[tuple[str, tuple[int, ...]]]]] = []
        self.peak = 0
        self._live: dict[int, int] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func.namespace == "aten" and func._opname not in ("detach", "lift_fresh", "_local_scalar_dense"):
            self.calls.append((func._opname, described(result)))
            given = {each.untyped_storage()._cdata for each in tree_leaves(args) if torch.is_tensor(each)}
            for storage in [each.untyped_storage() for each in tree_leaves(result) if torch.is_tensor(each)]:
                if storage._cdata not in given:
                    self._live[storage._cdata] = storage.nbytes()
                    weakref.finalize(storage, self._live.pop, storage._cdata, None)
            self.peak = max(self.peak, sum(self._live.values()))
        return result
