import threading
import time

_thread = threading.local()


def current():
    return getattr(_thread, "device", 0)


class Device:
    def __init__(self, device):
        self.id = device

    def use(self):
        _thread.device = self.id


class Stream:
    ptr = 1

    def __init__(self, non_blocking):
        self._device = current()

    def wait_event(self, event):
        assert event.done
        assert self._device == current()


class Event:
    done = False

    def __init__(self, block):
        pass

    def record(self, stream=None):
        self.done, self._time = True, time.perf_counter()

    def synchronize(self):
        assert self.done


class MemoryPool:
    def free_all_blocks(self):
        pass


def get_elapsed_time(start_event, end_event):
    return (end_event._time - start_event._time) * 1e3
