cimport cython

from .._model.operations cimport Segment

@cython.final
cdef class SoftRegistration:
    cdef SoftDomain _domain
    # A peer's address may be any 64-bit number, so sums of addresses stay Python's integers.
    cdef readonly object address, lkey, rkey, view
    cdef readonly Py_ssize_t length
    cdef readonly int rights

@cython.locals(start=Py_ssize_t)
cdef list _page_views(SoftRegistration region, addresses, Py_ssize_t length, int right)

@cython.final
cdef class SoftDomain:
    cdef readonly dict by_lkey, by_rkey
    cdef readonly set borrowers

    @cython.locals(region=SoftRegistration)
    cpdef remote(self, rkey, address, length, int right)
    @cython.locals(segment=Segment, region=SoftRegistration)
    cpdef local(self, tuple segments, Py_ssize_t offset, Py_ssize_t most, int right)
    cpdef bint scatter(self, tuple segments, Py_ssize_t offset, data)
