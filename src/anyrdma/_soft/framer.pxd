cimport cython

cdef Py_ssize_t _COPY_LIMIT, _BATCH_BYTES, _BATCH_PARTS
cdef tuple TRAILERS

@cython.final
cdef class Framer:
    cdef readonly list parts
    cdef readonly Py_ssize_t size
    cdef readonly bint full
    cdef public bint crc

    cpdef add(self, header, payload)
    cpdef drop(self, Py_ssize_t count)
