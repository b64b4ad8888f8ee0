cimport cython

from ..._model.operations cimport Operation
from ..memory.regions cimport Sliceable
from .dispatching cimport Dispatcher
from .requests cimport WorkRequest
from .steps cimport cut

cdef int READ, _READS, _IMMEDIATES, _ATOMICS, _RECEIVES, _TWO_SIDED

@cython.final
cdef class Plan:
    cdef readonly Dispatcher qp
    cdef readonly list requests, steps
    cdef readonly long long count, first_id, length
    cdef readonly int opcodes
    cdef readonly set regions
    cdef public bint running

    cdef bint has_receives(self)
    cdef bint is_one_sided(self)
    @cython.locals(request=WorkRequest)
    cpdef add(self, items)
    @cython.locals(region=Sliceable)
    cpdef check(self)
    @cython.locals(request=WorkRequest)
    cpdef list sinks(self)
    @cython.locals(request=WorkRequest, operation=Operation)
    cpdef encode(self, list sinks)

@cython.final
cdef class Batch:
    cdef Plan _plan

cdef _add_regions(set regions, WorkRequest request)
cdef Plan plan_of(Dispatcher qp, Batch batch)
cpdef Plan plan_work(Dispatcher qp, work)
