cdef class Signal:
    cdef readonly long long count
    cdef public object wake
    cdef object _event

    cpdef notify(self)
