"""An ordinary DDP script. It saves its weights, and each rank's losses, in the folder that it is given."""

import sys
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def main(folder):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(96, 12), torch.randint(3, (96,)))
    sampler = DistributedSampler(data)
    loader = DataLoader(data, batch_size=6, sampler=sampler, num_workers=1)
    net = nn.Sequential(nn.Linear(12, 20), nn.BatchNorm1d(20), nn.ReLU(), nn.Dropout(0.1), nn.Linear(20, 3))
    model = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.5)
    criterion = nn.CrossEntropyLoss()

    losses = []
    for epoch in range(3):
        sampler.set_epoch(epoch)
        model.train()
        for number, (x, y) in enumerate(loader):
            is_last = number % 2 == 1  # two batches make a step
            with nullcontext() if is_last else model.no_sync():
                loss = criterion(model(x), y) / 2
                loss.backward()
            losses.append(loss.item())
            if is_last:
                optimizer.step()
                optimizer.zero_grad()
        scheduler.step()
        model.eval()
        with torch.no_grad():
            right = sum((net(x).argmax(1) == y).sum() for x, y in DataLoader(data, batch_size=48))
        print(f"epoch {epoch}: {right} right")

    torch.save(losses, folder / f"losses{dist.get_rank()}.pt")
    if dist.get_rank() == 0:
        torch.save(net.state_dict(), folder / "weights.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
