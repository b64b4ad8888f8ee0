"""What makes Python objects pass for a C library: its structures, pointers and errno."""

import itertools
import threading

from anyrdma._verbs.objects.library import declarations

ffi = declarations()
#: Held during every call into the double, since the provider calls from several threads.
lock = threading.RLock()


def failing(code, result=-1):
    ffi.errno = code
    return result


class Heap:
    """No address is used twice, so a stale pointer is never taken for a live one."""

    def __init__(self):
        #: What stands behind each pointer that has not been destroyed.
        self.live = {}
        self.numbers = itertools.count(1024)
        self._memory = []

    def keep(self, memory):
        self._memory.append(memory)
        return memory

    def new(self, struct, **members):
        return self.keep(ffi.new(f"struct {struct} *", members))

    def create(self, struct, behind=None, **members):
        pointer = self.new(struct, **members)
        self.live[pointer] = behind
        return pointer

    def handle(self, struct):
        """Return a pointer to a structure whose members nobody reads."""
        return ffi.cast(f"struct {struct} *", next(self.numbers))


class Exports:
    """A library as ``dlopen`` returns it."""

    def __init__(self, library, adapter):
        for name in dir(library):
            if name.startswith(("ibv_", "_ibv_", "rdma_")):
                setattr(self, name, guarded(getattr(library, name), adapter))
        if hasattr(self, "ibv_get_cq_event"):
            # This one is called by its address.
            signature = "int(struct ibv_comp_channel *, struct ibv_cq **, void **)"
            self.ibv_get_cq_event = ffi.callback(signature, self.ibv_get_cq_event, error=-1)


def guarded(function, adapter):
    def call(*arguments):
        with lock:
            try:
                return function(*arguments)
            except Exception as error:
                # C would have crashed, so it must count even if the caller swallows it.
                adapter.violations.append(f"{function.__name__} raised {error!r}")
                raise

    return call
