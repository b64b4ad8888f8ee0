cimport cython

from ..._model.operations cimport Operation, new_operation, simple_operation
from ..._model.remote_region cimport aimed_at
from ..memory.regions cimport Element, GatherElement, ScatterElement

cdef int READ, SEND, WRITE, RECEIVE

cdef class WorkRequest:
    cdef public Operation _operation
    cdef public object _region
    cdef public tuple _more_regions

    @cython.locals(element=Element)
    cdef Operation _take(self, int opcode, elements, kind)
    @cython.locals(request=WorkRequest)
    cdef _with_immediate(self, int opcode, immediate)
    cdef _make_atomic(self, int opcode, scatter, remote)

@cython.final
cdef class SendWorkRequest(WorkRequest):
    pass

@cython.final
cdef class ReceiveWorkRequest(WorkRequest):
    pass

@cython.final
cdef class WriteWorkRequest(WorkRequest):
    pass

@cython.final
cdef class ReadWorkRequest(WorkRequest):
    pass

@cython.final
cdef class FetchAddWorkRequest(WorkRequest):
    pass

@cython.final
cdef class CompareSwapWorkRequest(WorkRequest):
    pass
