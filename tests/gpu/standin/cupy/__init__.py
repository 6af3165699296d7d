"""A strict stand-in for CuPy, on the CPU. It offers only the calls that labkit may make, which a test holds
to the real package's. It refuses what a GPU would: host arrays as operands, implicit copies to the host,
misaligned views, and arrays of another device. It says nothing about streams, real NCCL or speed.
"""

import operator
import types

import cupyx
import numpy

from cupy import cuda


def _raw(x):
    if isinstance(x, numpy.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if isinstance(x, tuple | list):
        return type(x)(map(_raw, x))
    if isinstance(x, ndarray) and x._device != cuda.current():
        raise ValueError(f"The array is on device {x._device}, and the current device is {cuda.current()}")
    return x._values if isinstance(x, ndarray) else x


def _call(function, *args, **options):
    result = function(*_raw(args), **{name: _raw(value) for name, value in options.items()})
    return tuple(map(ndarray, result)) if isinstance(result, tuple) else ndarray(result)


class ndarray:
    __array_ufunc__ = None

    def __init__(self, values):
        self._values, self._device = numpy.asarray(values), cuda.current()

    __cuda_array_interface__ = property(lambda self: {})
    data = property(lambda self: types.SimpleNamespace(ptr=self._values.ctypes.data))
    T = property(lambda self: ndarray(_raw(self).T))

    def __array__(self, *args, **options):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __getitem__(self, index):
        return _call(operator.getitem, self, index)

    def __setitem__(self, index, value):
        _raw(self)[_raw(index)] = _raw(value)

    def get(self, stream=None, out=None, blocking=True):
        if out is None:
            return _raw(self).copy()
        assert blocking or id(out) in cupyx.pinned, "only a copy to pinned memory can run beside kernels"
        assert (out.shape, out.dtype) == (self.shape, self.dtype)
        out[...] = _raw(self)
        return out

    def set(self, arr, stream=None):
        assert (arr.shape, arr.dtype) == (self.shape, self.dtype)
        _raw(self)[...] = arr

    def view(self, dtype):
        assert self.data.ptr % numpy.dtype(dtype).itemsize == 0, "cudaErrorMisalignedAddress"
        return ndarray(_raw(self).view(dtype))

    def astype(self, dtype, copy=True):
        return ndarray(_raw(self).astype(dtype, copy=copy))

    def transpose(self, *axes):
        return ndarray(_raw(self).transpose(*axes))

    def reshape(self, *shape):
        return ndarray(_raw(self).reshape(*shape))


def _reduction(name):
    return lambda self, axis=None, keepdims=False: ndarray(
        getattr(_raw(self), name)(axis=axis, keepdims=keepdims)
    )


for _name in "shape dtype size ndim nbytes flags".split():  # noqa: SIM905
    setattr(ndarray, _name, property(operator.attrgetter(f"_values.{_name}")))
for _name in "sum max mean any".split():  # noqa: SIM905
    setattr(ndarray, _name, _reduction(_name))
for _name in "len float int bool".split():  # noqa: SIM905
    setattr(ndarray, f"__{_name}__", lambda self, name=_name: getattr(self._values, f"__{name}__")())
_BINARY = ["add", "sub", "mul", "truediv", "matmul", "and", "rshift", "lshift"]
_SPECIAL = [
    *(side + name for name in _BINARY for side in ("", "r", "i")),
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "neg",
    "invert",
]
for _name in [*(f"__{name}__" for name in _SPECIAL), "copy", "flatten"]:
    setattr(ndarray, _name, lambda *args, name=_name: _call(getattr(numpy.ndarray, name), *args))
for _name in "abs exp log sqrt maximum where concatenate argpartition packbits unpackbits arange".split():  # noqa: SIM905
    globals()[_name] = lambda *args, name=_name: _call(getattr(numpy, name), *args)
for _name in "empty zeros zeros_like ascontiguousarray".split():  # noqa: SIM905
    globals()[_name] = lambda *args, name=_name: _call(getattr(numpy, name), *args)

linalg = types.SimpleNamespace(qr=lambda a: _call(numpy.linalg.qr, a))


def asarray(a):
    return a if isinstance(a, ndarray) else ndarray(numpy.array(a))


def clip(a, a_min, a_max, out=None):
    return _call(numpy.clip, a, a_min, a_max, out=out)


def matmul(a, b, /, out=None):
    assert out is None or out.dtype == a.dtype
    return _call(numpy.matmul, a, b, out=out)


def get_default_memory_pool():
    return cuda.MemoryPool()
