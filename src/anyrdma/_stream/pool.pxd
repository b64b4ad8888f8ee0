cimport cython

@cython.final
cdef class MessageBuffer:
    cdef readonly Py_ssize_t capacity, scale, start
    cdef readonly object message, pages, region, wr_id
    cdef readonly tuple segments

cdef class BufferPool:
    cdef public long long most, scale, capacity, first_capacity, traffic
    cdef object _qp, _on_growth, _largest_scale, _ceiling, _charged
    cdef list _free_first, _free_grown
    cdef set _grown
