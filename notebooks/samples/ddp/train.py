"""A small DDP job with a fault. Plain torchrun runs it too: torchrun --nproc-per-node 2 train.py"""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Records(Dataset):
    def __init__(self, lengths):
        self.lengths = lengths

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        time.sleep(self.lengths[index] * 1e-5)  # a longer record takes longer to read
        x = torch.randn(64)
        return x, x.sum(0, keepdim=True)


dist.init_process_group("gloo")
lengths = torch.randint(1, 1000, (640,), generator=torch.Generator().manual_seed(0)).sort().values
my_lengths = lengths.chunk(dist.get_world_size())[dist.get_rank()].tolist()

model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 1)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for x, y in DataLoader(Records(my_lengths), batch_size=8, shuffle=True):
    optimizer.zero_grad()
    nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()
dist.destroy_process_group()
