import weakref

import numpy

pinned = weakref.WeakValueDictionary()


def empty_pinned(shape, dtype):
    array = numpy.empty(shape, dtype)
    pinned[id(array)] = array
    return array
