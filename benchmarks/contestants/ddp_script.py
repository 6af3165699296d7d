"""A plain DDP script, for any launcher. It writes its median step's seconds to the file that it is given."""

import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

WARM_UP = 10


def main(file, width, depth, batch_size, steps):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.ReLU()) for _ in range(depth)]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*blocks))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    data = TensorDataset(torch.randn(batch_size, width))
    loader = DataLoader(data, batch_sampler=[range(batch_size)] * (WARM_UP + steps))

    ends = []
    for (x,) in loader:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        ends.append(time.perf_counter())
    if dist.get_rank() == 0:
        lengths = [end - start for start, end in zip(ends[WARM_UP - 1 :], ends[WARM_UP:], strict=False)]
        Path(file).write_text(str(statistics.median(lengths)))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
