cimport cython

from ..._model.operations cimport Operation
from .dispatching cimport Dispatcher

cdef int COMPARE_SWAP, FETCH_ADD, READ, RECEIVE
cdef long long _SHORT_REQUEST

@cython.final
cdef class Step:
    cdef readonly long long after, after_window, size, length, last_id
    cdef readonly object payload
    cdef readonly bint interim

cpdef long long longest_step(long long length)
cdef bint _must_wait(int previous, int opcode)
@cython.locals(step=Step, other=Step, most="long long")
cpdef list cut(Dispatcher qp, list operations, long long first_id, long long count, long long length, bint in_doubt)
@cython.locals(step=Step, chain=list, operation=Operation, size="long long", length="long long")
cdef list _divide(list operations, long long most, long long longest)
