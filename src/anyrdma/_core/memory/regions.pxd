cimport cython
from libc.stdint cimport uint32_t, uint64_t

from ..._model.operations cimport Segment, new_segment
from ..._model.remote_region cimport length_within

cdef object index

cdef class Element:
    cdef readonly object _region
    cdef uint64_t _address, _length
    cdef uint32_t _lkey

@cython.final
cdef class GatherElement(Element):
    pass

@cython.final
cdef class ScatterElement(Element):
    pass

cdef class Sliceable:
    cdef readonly uint64_t _address, _length
    cdef readonly uint32_t _lkey
    cdef readonly bint _writable
    cdef public object _domain
    cdef public Py_ssize_t _users

    @cython.locals(start=uint64_t)
    cdef Element _place(self, Element element, str call, offset, length)

cpdef Segment segment_of(Element element)
