"""One process of MXNet 1.9.1. A scheduler or a server does all its work within the import."""

import common
import mxnet as mx
from mxnet import autograd, gluon


def sums(kv, key, nbytes):
    x = mx.nd.zeros(nbytes // 4)
    kv.init(key, x)

    def fill(values):
        x[:] = values
        x.wait_to_read()

    def add_up():
        kv.pushpull(key, x, out=x)
        x.wait_to_read()

    return common.time_sums(nbytes, kv.rank, kv.num_workers, fill, add_up, x.asnumpy, kv._barrier)


def train(kv):
    net, loss = gluon.nn.HybridSequential(), gluon.loss.SoftmaxCrossEntropyLoss()
    net.add(gluon.nn.Dense(1024, "relu"), gluon.nn.Dense(1024, "relu"), gluon.nn.Dense(10))
    net.initialize(mx.init.Xavier())
    for block in net, loss:
        block.hybridize(static_alloc=True, static_shape=True)
    settings = {"learning_rate": common.LR, "momentum": common.MOMENTUM}
    trainer = gluon.Trainer(net.collect_params(), "sgd", settings, kvstore=kv, update_on_kvstore=True)

    def step(x, y):
        with autograd.record():
            losses = loss(net(mx.nd.from_numpy(x)), mx.nd.array(y))
        losses.backward()
        trainer.step(common.BATCH * kv.num_workers)
        losses.wait_to_read()  # only the forward pass, so that the exchange overlaps the next step's

    return common.time_training(kv.rank, kv.num_workers, step, lambda x: net(mx.nd.array(x)).asnumpy())


if __name__ == "__main__":
    job = common.job()
    kv = mx.kv.create(job.get("kvstore", "dist_sync"))
    common.report([sums(kv, *each) for each in enumerate(job["sizes"])] if "sizes" in job else [train(kv)])
