"""Layers that work on images: convolution and pooling. A sample is (channels, height, width)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from labkit.config.validated import Count, Index
from labkit.cost import Cost, Product
from labkit.device import Array, Shape, namespace
from labkit.errors import ConfigError
from labkit.kernels import convolution
from labkit.kernels.convolution import DirectConvolution
from labkit.kernels.products import matmul
from labkit.nn.layers import Layer
from labkit.nn.precision import wide


class _Windowed(Layer):
    """A layer that slides a square window over each image, and gives one output for each place it stops.

    The loops here run over the few cells of a window, and never over the many windows: one slice of
    the image holds a given cell of all the windows at once. In memory the batch comes last, so that
    such a slice is made of long runs, which NumPy is quick on.
    """

    kernel: int  # the window's side
    stride: int  # how far it moves from one place to the next
    padding: int  # the width of the border that is put round the image first

    def __post_init__(self) -> None:
        self._check(kernel=Count, stride=Count, padding=Index)

    def _place_windows(self, shape: Shape) -> Shape:
        """Return how many rows and columns of windows fit on samples of this shape."""
        padded_sides = [side + 2 * self.padding for side in shape[1:]]
        if len(shape) != 3 or min(padded_sides) < self.kernel:
            raise ConfigError(f"model: {self} is given samples of shape {shape}, and needs larger images.")
        self._grid = tuple((side - self.kernel) // self.stride + 1 for side in padded_sides)
        return self._grid

    def _padded(self, x: Array, fill: float) -> Array:
        batch, channels, height, width = x.shape
        sides = height + 2 * self.padding, width + 2 * self.padding
        padded = _batch_first(namespace(x).empty((channels, *sides, batch), x.dtype))
        padded[...] = fill
        self._unpadded(padded)[...] = x
        return padded

    def _unpadded(self, padded: Array) -> Array:
        """A view of the images without their border."""
        height, width = padded.shape[2:]
        border = self.padding
        return padded[:, :, border : height - border, border : width - border]

    def _cells(self, padded: Array) -> Iterator[Array]:
        """For each cell of the window in turn, a view of the pixels that lie in it in every window."""
        rows, columns = self._grid
        for top in range(self.kernel):
            for left in range(self.kernel):
                bottom = top + rows * self.stride
                right = left + columns * self.stride
                yield padded[:, :, top : bottom : self.stride, left : right : self.stride]


@dataclass
class Conv(_Windowed):
    """A convolution over images, with so many `channels` of output.

    Each filter is `kernel` pixels square, and moves by `stride` pixels. `padding` adds zeros round the image.

    It is done as one matrix product. Each window is copied into a column of a matrix, and each output
    channel's filter is a row of W. Then y = W·columns, and the gradients are those of a dense layer. This is
    known as im2col.

    Where the filters are small, the copying would take longer than the product. Then a `DirectConvolution`
    makes the same three products with no columns.
    """

    kind = "conv"
    channels: int
    kernel: int = 3
    stride: int = 1
    padding: int = 0
    bias: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check(channels=Count)

    def size_to(self, shape: Shape, classes: int) -> Shape:
        grid = self._place_windows(shape)
        inputs = shape[0]
        self.shapes = {"weight": (self.channels, inputs, self.kernel, self.kernel)}
        if self.bias:
            self.shapes["bias"] = (self.channels,)
        # A multiply and an add for each weight, in each window.
        self.flops = 2 * math.prod(self.shapes["weight"]) * math.prod(grid)
        return (self.channels, *grid)

    def cost(self) -> Cost:
        product = Product(
            self.flops, self.inputs, self.outputs, math.prod(self.shapes["weight"]), "convolution"
        )
        return Cost.of_layer([product], values=2 * self.outputs if self.bias else 0, kernels=1)

    def forward(self, x: Array) -> Array:
        self._direct = None
        if convolution.suits(wide(x), self._filters(), flops=len(x) * self.flops):
            images = _batch_last(wide(x))
            self._direct = DirectConvolution(images, self.kernel, self.stride, self.padding, self._grid)
            y = self._direct.forward(self._filters())
        else:
            self._columns = self._to_columns(wide(x))  # (inputs · cells, windows)
            y = matmul(self._filters(), self._columns)  # (channels, windows)
        y = y.reshape(self.channels, *self._grid, len(x))
        if self.bias:
            y += self.params["bias"].reshape(-1, 1, 1, 1)
        return _batch_first(y).astype(x.dtype, copy=False)

    def backward(self, dy: Array) -> Array:
        dy_matrix = _batch_last(wide(dy)).reshape(self.channels, -1)  # (channels, windows)
        if self._direct:
            dfilters, dx = self._direct.backward(self._filters(), dy_matrix, wants_dx=not self.first)
        else:
            dfilters = matmul(dy_matrix, self._columns.T)
            dx = None if self.first else self._from_columns(matmul(self._filters().T, dy_matrix))
        self.grads["weight"][...] = dfilters.reshape(self.shapes["weight"])
        if self.bias:
            self.grads["bias"][...] = dy_matrix.sum(axis=1)
        return None if dx is None else _batch_first(dx).astype(dy.dtype, copy=False)

    def _filters(self) -> Array:
        return wide(self.params["weight"]).reshape(self.channels, -1)  # (channels, inputs · cells)

    def _to_columns(self, x: Array) -> Array:
        """A matrix with a column for each window of each sample."""
        padded = self._padded(x, fill=0)
        self._padded_shape = _batch_last(padded).shape
        batch, inputs = x.shape[:2]
        cells = self.kernel**2
        columns = namespace(x).empty((inputs, cells, *self._grid, batch), x.dtype)
        for cell, pixels in enumerate(self._cells(padded)):
            columns[:, cell] = _batch_last(pixels)
        return columns.reshape(inputs * cells, -1)

    def _from_columns(self, dcolumns: Array) -> Array:
        """The gradient of `_to_columns`, batch last. A pixel gets the sum from all windows that it is in."""
        inputs, _, _, batch = self._padded_shape
        dcolumns = dcolumns.reshape(inputs, self.kernel**2, *self._grid, batch)
        dpadded = _batch_first(namespace(dcolumns).zeros(self._padded_shape, dcolumns.dtype))
        for cell, dpixels in enumerate(self._cells(dpadded)):
            dpixels += _batch_first(dcolumns[:, cell])
        return _batch_last(self._unpadded(dpadded))


def _batch_last(x: Array) -> Array:
    return x.transpose(1, 2, 3, 0)


def _batch_first(x: Array) -> Array:
    return x.transpose(3, 0, 1, 2)


@dataclass
class MaxPool(_Windowed):
    """Shrink an image by keeping only the largest value of each window of `kernel` by `kernel` pixels.

    The gradient goes to the first cell that has that value.
    """

    kind = "pool"
    kernel: int = 2
    stride: int = 2
    padding: int = 0

    def size_to(self, shape: Shape, classes: int) -> Shape:
        self.shapes = {}
        return (shape[0], *self._place_windows(shape))

    def forward(self, x: Array) -> Array:
        self._x = self._padded(x, fill=-math.inf) if self.padding else x
        largest, *other_cells = self._cells(self._x)
        for pixels in other_cells:
            largest = namespace(x).maximum(largest, pixels)
        self._y = largest
        return largest

    def backward(self, dy: Array) -> Array:
        dx = namespace(dy).zeros_like(self._x)
        # Once a cell has taken a window's gradient, none is left for one that ties.
        unclaimed = _batch_first(_batch_last(dy).copy())
        for pixels, dpixels in zip(self._cells(self._x), self._cells(dx), strict=True):
            claimed = unclaimed * (pixels == self._y)
            dpixels += claimed
            unclaimed -= claimed
        return self._unpadded(dx)


@dataclass
class GlobalAvgPool(Layer):
    """Reduce an image to one value for each channel, which is that channel's mean."""

    kind = "pool"

    def size_to(self, shape: Shape, classes: int) -> Shape:
        if len(shape) != 3:
            raise ConfigError(f"model: GlobalAvgPool is given samples of shape {shape}, and needs images.")
        channels, self._height, self._width = shape
        self.shapes = {}
        return (channels,)

    def forward(self, x: Array) -> Array:
        return wide(x).mean(axis=(2, 3)).astype(x.dtype, copy=False)  # (batch, channels)

    def backward(self, dy: Array) -> Array:
        batch, channels = dy.shape
        dx = _batch_first(namespace(dy).empty((channels, self._height, self._width, batch), dy.dtype))
        dx[...] = dy[:, :, None, None] / (self._height * self._width)  # every pixel has an equal share
        return dx
