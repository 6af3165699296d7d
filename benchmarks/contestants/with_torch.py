"""One rank of PyTorch over gloo: its allreduce, or DistributedDataParallel with a fused optimizer."""

import time

import common
import numpy as np
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel


def sums(nbytes):
    x = torch.empty(nbytes // 4)
    calls = lambda values: np.copyto(x.numpy(), values), lambda: dist.all_reduce(x), x.numpy, dist.barrier
    return common.time_sums(nbytes, dist.get_rank(), dist.get_world_size(), *calls)


def train(name):
    module = common.torch_model(name)
    model = DistributedDataParallel(module, gradient_as_bucket_view=True, static_graph=True)
    optimizer = torch.optim.SGD(model.parameters(), common.LR, common.MOMENTUM, fused=True)

    def step(x, y):
        optimizer.zero_grad()
        cross_entropy(model(torch.from_numpy(x)), torch.from_numpy(y)).backward()
        optimizer.step()

    predict = torch.no_grad()(lambda x: module(torch.from_numpy(x)).numpy())
    return common.time_training(dist.get_rank(), dist.get_world_size(), step, predict)


def fine_tune():
    model = DistributedDataParallel(common.language_model(), gradient_as_bucket_view=True, static_graph=True)
    optimizer = common.language_optimizer(model)
    batches = torch.from_numpy(common.tokens()[dist.get_rank() :: dist.get_world_size()]).split(common.LINES)
    losses, ends = [], []
    for ids in batches:
        optimizer.zero_grad()
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        ends.append(time.perf_counter())
    common.check_loss_fell(losses)
    return np.diff(ends)[common.LANGUAGE_WARM_UP - 1 :].mean()


if __name__ == "__main__":
    job = common.job()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    if "sizes" in job:
        common.report([*map(sums, job["sizes"])])
    else:
        common.report([fine_tune() if job["work"] == "language" else train(job["work"])])
    dist.destroy_process_group()
