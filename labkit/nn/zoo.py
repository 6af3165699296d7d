"""The built-in models."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from labkit.config.limits import MOST_LAYERS, check_size
from labkit.nn.block_model import BlockBlueprint
from labkit.nn.layers import Dense, Dropout, Layer, ReLU
from labkit.nn.network import Sequential
from labkit.nn.normalization import BatchNorm
from labkit.nn.residual import Residual
from labkit.nn.spatial import Conv, GlobalAvgPool, MaxPool
from labkit.nn.transformer.blueprint import gpt


def mlp(hidden: int | Sequence[int] = (256,)) -> Sequential:
    """Make a multilayer perceptron, a network of dense layers with ReLUs between them.

    `hidden` lists the widths of the hidden layers. A last layer has one output for each class.

    >>> [(layer.name, layer.size) for layer in mlp(hidden=(32,)).describe((8, 8), classes=10)]
    [('dense1', 2080), ('dense2', 330)]
    """
    widths = hidden if isinstance(hidden, Sequence) else (hidden,)
    check_size("The number of hidden layers", len(widths), MOST_LAYERS)
    return Sequential(*_classifier(widths), name=f"labkit.nn.mlp(hidden={tuple(widths)})")


def lenet() -> Sequential:
    """After LeCun et al. (1998), with ReLUs and max pooling, and padded so that small images fit."""
    return Sequential(
        *_conv_relu(6, kernel=5),
        MaxPool(),
        *_conv_relu(16, kernel=5),
        MaxPool(),
        *_classifier((120, 84)),
        name="lenet",
    )


def alexnet() -> Sequential:
    """The single-tower form, from Krizhevsky, "One weird trick for parallelizing ..." (2014)."""
    return Sequential(
        Conv(64, kernel=11, stride=4, padding=2),
        ReLU(),
        MaxPool(kernel=3, stride=2),
        *_conv_relu(192, kernel=5),
        MaxPool(kernel=3, stride=2),
        *_conv_relu(384, kernel=3),
        *_conv_relu(256, kernel=3),
        *_conv_relu(256, kernel=3),
        MaxPool(kernel=3, stride=2),
        *_classifier((4096, 4096), dropout=True),
        name="alexnet",
    )


def vgg16() -> Sequential:
    """Simonyan and Zisserman (2015). Nine tenths of its weights are in its last three layers."""
    features: list[Layer] = []
    for channels, convolutions in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(convolutions):
            features += _conv_relu(channels, kernel=3)
        features.append(MaxPool())
    return Sequential(*features, *_classifier((4096, 4096), dropout=True), name="vgg16")


def _conv_relu(channels: int, kernel: int) -> list[Layer]:
    """Padded so that the image keeps its size."""
    return [Conv(channels, kernel, padding=kernel // 2), ReLU()]


def _classifier(widths: Sequence[int], dropout: bool = False) -> list[Layer]:
    layers: list[Layer] = []
    for width in widths:
        layers += [Dense(width), ReLU()]
        if dropout:
            layers.append(Dropout())
    return [*layers, Dense()]


class _Stage(NamedTuple):
    """A ResNet's residual blocks at one size of image."""

    width: int
    blocks: int


_RESNET_STAGES = {
    18: [_Stage(64, 2), _Stage(128, 2), _Stage(256, 2), _Stage(512, 2)],
    50: [_Stage(64, 3), _Stage(128, 4), _Stage(256, 6), _Stage(512, 3)],
    152: [_Stage(64, 3), _Stage(128, 8), _Stage(256, 36), _Stage(512, 3)],
}
_BOTTLENECK_GROWTH = 4  # a bottleneck block's output has this many times its width in channels


def resnet(depth: int) -> Sequential:
    """He et al., "Deep Residual Learning for Image Recognition" (2016)."""
    return Sequential(
        *_conv_norm(64, kernel=7, stride=2),
        ReLU(),
        MaxPool(kernel=3, stride=2, padding=1),
        *_residual_stages(_RESNET_STAGES[depth], channels=64, bottleneck=depth >= 50),
        GlobalAvgPool(),
        Dense(),
        name=f"resnet{depth}",
    )


def resnet20() -> Sequential:
    """The smallest of He et al.'s networks for CIFAR, with projections as its shortcuts."""
    return Sequential(
        *_conv_norm(16, kernel=3),
        ReLU(),
        *_residual_stages([_Stage(16, 3), _Stage(32, 3), _Stage(64, 3)], channels=16, bottleneck=False),
        GlobalAvgPool(),
        Dense(),
        name="resnet20",
    )


def _residual_stages(stages: Sequence[_Stage], channels: int, bottleneck: bool) -> list[Layer]:
    """`channels` is that of the input. Each stage but the first begins by halving the image's sides."""
    layers: list[Layer] = []
    for number, stage in enumerate(stages):
        outputs = stage.width * _BOTTLENECK_GROWTH if bottleneck else stage.width
        for block in range(stage.blocks):
            stride = 2 if number > 0 and block == 0 else 1
            body = _bottleneck_body(stage.width, stride) if bottleneck else _basic_body(stage.width, stride)
            # The shortcut is added to the body's output, so it must change the shape whenever that does.
            keeps_shape = outputs == channels and stride == 1
            shortcut = [] if keeps_shape else _conv_norm(outputs, kernel=1, stride=stride)
            layers += [Residual(body, shortcut), ReLU()]
            channels = outputs
    return layers


def _basic_body(width: int, stride: int) -> list[Layer]:
    return [*_conv_norm(width, kernel=3, stride=stride), ReLU(), *_conv_norm(width, kernel=3)]


def _bottleneck_body(width: int, stride: int) -> list[Layer]:
    """The costly convolution works on few channels, between cheap ones that narrow and widen."""
    return [
        *_conv_norm(width, kernel=1),
        ReLU(),
        *_conv_norm(width, kernel=3, stride=stride),
        ReLU(),
        *_conv_norm(width * _BOTTLENECK_GROWTH, kernel=1),
    ]


def _conv_norm(channels: int, kernel: int, stride: int = 1) -> list[Layer]:
    """The convolution has no bias, as the norm would subtract it again."""
    return [Conv(channels, kernel, stride, padding=kernel // 2, bias=False), BatchNorm()]


IMAGENET = (3, 224, 224), 1000  # the shape of a sample, and the number of classes
IMAGENET_MODELS: dict[str, Callable[[], Sequential]] = {
    "alexnet": alexnet,
    "vgg16": vgg16,
    **{f"resnet{depth}": partial(resnet, depth) for depth in _RESNET_STAGES},
}
MODELS: dict[str, Callable[[], BlockBlueprint]] = {
    "mlp": mlp,
    "mlp-wide": partial(mlp, (1024, 1024)),
    "lenet": lenet,
    "resnet20": resnet20,
    "gpt": partial(gpt, layers=2, hidden=64, heads=8, ffn=128, seq_len=12),
    **IMAGENET_MODELS,
}
