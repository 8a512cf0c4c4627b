"""Plan a block for tensor parallelism, and run it with DTensor.

torchrun --standalone --nproc-per-node 2 tensor_parallel.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import foreshape as fs


class Block(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up_proj = nn.Linear(width, 4 * width)
        self.down_proj = nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down_proj(self.up_proj(self.norm(x)).relu())


def build() -> tuple[nn.Module, dict[str, str]]:
    return Block(), {"x": "float32[batch, seq, 64]"}


def main() -> None:
    if not dist.is_initialized():
        dist.init_process_group("gloo")  # on GPUs: "nccl" here, and "cuda" below
    ranks = dist.get_world_size()
    torch.manual_seed(0)
    block, inputs = build()
    x = torch.randn(2, 5, 64)
    expected = block(x)

    splits = {"up_proj.weight": "S(0)", "down_proj.weight": "S(1)"}
    plan = fs.infer(block, inputs=inputs).shard(mesh={"tp": ranks}, splits=splits)
    plan.apply(block, init_device_mesh("cpu", (ranks,), mesh_dim_names=("tp",)))

    torch.testing.assert_close(block(x), expected)
    if dist.get_rank() == 0:
        print(plan)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
