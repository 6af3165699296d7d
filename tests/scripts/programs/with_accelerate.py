"""An ordinary script for Hugging Face's Accelerate."""

import sys

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
set_seed(0)
data = TensorDataset(torch.randn(128, 12), torch.randint(3, (128,)))
model = nn.Sequential(nn.Linear(12, 20), nn.Tanh(), nn.Linear(20, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(data, batch_size=8, shuffle=True))

for _ in range(3):
    for x, y in loader:
        with accelerator.accumulate(model):
            accelerator.backward(nn.functional.cross_entropy(model(x), y))
            optimizer.step()
            optimizer.zero_grad()

accelerator.wait_for_everyone()
accelerator.save(accelerator.unwrap_model(model).state_dict(), f"{sys.argv[1]}/weights.pt")
accelerator.end_training()
