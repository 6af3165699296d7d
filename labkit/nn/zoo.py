"""The built-in models."""

from collections.abc import Callable, Sequence
from functools import partial

from labkit.nn.layers import Dense, Dropout, Layer, ReLU
from labkit.nn.network import Sequential
from labkit.nn.spatial import BatchNorm, Conv, GlobalAvgPool, MaxPool, Residual


def mlp(hidden: int | Sequence[int] = (256,)) -> Sequential:
    """Dense layers of these widths with ReLUs between them, and one output for each class.

    >>> [(layer.name, layer.size) for layer in mlp(hidden=(32,)).describe((8, 8), classes=10)]
    [('dense1', 2080), ('dense2', 330)]
    """
    widths = tuple(hidden) if isinstance(hidden, Sequence) else (hidden,)
    return Sequential(*_classifier(widths), name=f"labkit.nn.mlp(hidden={widths})")


def _classifier(widths: Sequence[int], dropout: bool = False) -> list[Layer]:
    hidden = [[Dense(width), ReLU(), *[Dropout()] * dropout] for width in widths]
    return [*(layer for layers in hidden for layer in layers), Dense()]


def lenet() -> Sequential:
    """After LeCun et al. (1998), with ReLUs and max pooling, and padded so that small images fit."""
    features = [Conv(6, 5, padding=2), ReLU(), MaxPool(), Conv(16, 5, padding=2), ReLU(), MaxPool()]
    return Sequential(*features, *_classifier((120, 84)), name="lenet")


def resnet20() -> Sequential:
    """The smallest of He et al.'s networks for CIFAR, with projections as its shortcuts."""
    layers, channels = [*_normed_conv(16, 3), ReLU()], 16
    for width in (16, 16, 16, 32, 32, 32, 64, 64, 64):
        layers += _block(channels, width, stride=width // channels, bottleneck=False)
        channels = width
    return Sequential(*layers, GlobalAvgPool(), Dense(), name="resnet20")


def alexnet() -> Sequential:
    """The single-tower form, from Krizhevsky, "One weird trick for parallelizing ..." (2014)."""
    features: list[Layer] = [
        *(Conv(64, 11, stride=4, padding=2), ReLU(), MaxPool(3, 2)),
        *(Conv(192, 5, padding=2), ReLU(), MaxPool(3, 2)),
        *(Conv(384, padding=1), ReLU(), Conv(256, padding=1), ReLU()),
        *(Conv(256, padding=1), ReLU(), MaxPool(3, 2)),
    ]
    return Sequential(*features, *_classifier((4096, 4096), dropout=True), name="alexnet")


def vgg16() -> Sequential:
    """Simonyan and Zisserman (2015). Nine tenths of its weights are in its last three layers."""
    features: list[Layer] = []
    for channels, repeats in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(repeats):
            features += [Conv(channels, padding=1), ReLU()]
        features.append(MaxPool())
    return Sequential(*features, *_classifier((4096, 4096), dropout=True), name="vgg16")


def resnet(depth: int) -> Sequential:
    """He et al., "Deep Residual Learning for Image Recognition" (2016)."""
    repeats = {18: (2, 2, 2, 2), 50: (3, 4, 6, 3), 152: (3, 8, 36, 3)}[depth]
    layers = [*_normed_conv(64, 7, stride=2), ReLU(), MaxPool(3, 2, padding=1)]
    channels = 64
    for stage, count in enumerate(repeats):
        for block in range(count):
            width, stride = 64 << stage, 2 if stage and not block else 1
            layers += _block(channels, width, stride, bottleneck=depth >= 50)
            channels = width * 4 if depth >= 50 else width
    return Sequential(*layers, GlobalAvgPool(), Dense(), name=f"resnet{depth}")


def _block(channels: int, width: int, stride: int, bottleneck: bool) -> list[Layer]:
    if bottleneck:
        body = [*_normed_conv(width, 1), ReLU(), *_normed_conv(width, 3, stride), ReLU()]
        body += _normed_conv(outputs := width * 4, 1)
    else:
        body = [*_normed_conv(width, 3, stride), ReLU(), *_normed_conv(outputs := width, 3)]
    shortcut = _normed_conv(outputs, 1, stride) if (outputs, stride) != (channels, 1) else []
    return [Residual(body, shortcut), ReLU()]


def _normed_conv(channels: int, kernel: int, stride: int = 1) -> list[Layer]:
    return [Conv(channels, kernel, stride, padding=kernel // 2, bias=False), BatchNorm()]


IMAGENET = (3, 224, 224), 1000  # the shape of a sample, and the number of classes
IMAGENET_MODELS: dict[str, Callable[[], Sequential]] = {
    "alexnet": alexnet,
    "vgg16": vgg16,
    **{f"resnet{depth}": partial(resnet, depth) for depth in (18, 50, 152)},
}
MODELS: dict[str, Callable[[], Sequential]] = {
    "mlp": mlp,
    "mlp-wide": partial(mlp, (1024, 1024)),
    "lenet": lenet,
    "resnet20": resnet20,
    **IMAGENET_MODELS,
}
