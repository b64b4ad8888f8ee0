cimport cython

cdef object _SOCKETS_PER_FETCH
cdef Py_ssize_t _MOST_UNPARKED

@cython.final
cdef class SoftChannel:
    cdef object __weakref__, _epoll, _wakeup_fd
    cdef dict _handlers, _masks, _active, _parked, _ready
    cdef list _sets, _events
    cdef double _period_end
    cdef bint _fetch_is_coming

    cdef _wake(self)
