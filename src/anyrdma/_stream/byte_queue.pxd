cimport cython

cdef Py_ssize_t _SMALL, _LONGEST_JOINED

@cython.final
cdef class ByteQueue:
    cdef readonly object chunks

    cpdef append(self, data)
    cpdef Py_ssize_t first_length(self)
    cpdef list take(self, Py_ssize_t most)

cpdef joined(pieces)
