"""A small PyTorch encoder."""

import torch
from torch import nn


class Encoder(nn.Module):
    def __init__(self, width: int = 64, depth: int = 2) -> None:
        super().__init__()
        self.words = nn.Embedding(32000, width)
        self.positions = nn.Embedding(512, width)
        self.layers = nn.Sequential(
            *[nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True) for _ in range(depth)]
        )
        self.head = nn.Linear(width, 2)

    def forward(self, ids: torch.Tensor) -> dict[str, torch.Tensor]:
        positions = torch.arange(ids.shape[1], device=ids.device)
        states = self.layers(self.words(ids) + self.positions(positions))
        return {"states": states, "logits": self.head(states[:, 0])}
