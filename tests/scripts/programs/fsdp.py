"""An ordinary FSDP2 script, with no DataLoader. Its sizes do not divide evenly among the ranks."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(10, 33), nn.GELU(), nn.Linear(33, 1))
for part in model[0], model[2], model:
    fully_shard(part)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

torch.manual_seed(1 + dist.get_rank())
for _ in range(12):
    x = torch.randn(8, 10)
    nn.functional.mse_loss(model(x), x.sum(1, keepdim=True)).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()

weights = {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}
if dist.get_rank() == 0:
    torch.save(weights, f"{sys.argv[1]}/weights.pt")
dist.barrier()
dist.destroy_process_group()
