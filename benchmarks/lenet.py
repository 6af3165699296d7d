"""The built-in LeNet on Fashion-MNIST, with two workers. It exits with 1 below 87%.

python3 env/run.py python benchmarks/lenet.py
"""

import sys

import labkit

run = labkit.train(
    model="lenet", dataset="fashion-mnist", workers=2, kvstore="allreduce", epochs=2, lr_epochs=[1.5]
)
print(f"{run.accuracy:.1%} after {run.epochs.time.iloc[-1]:.0f} s, at {run.throughput:,.0f} samples/s")
sys.exit(run.accuracy < 0.87)
