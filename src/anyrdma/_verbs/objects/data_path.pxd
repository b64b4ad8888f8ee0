cimport cython
from libc.stdint cimport uint32_t, uint64_t, uintptr_t

from ..._model.operations cimport Operation, Segment, new_operation, new_segment, simple_operation
from . cimport calls

cdef int COMPARE_SWAP, READ, SEND
cdef uint32_t IBV_SEND_INLINE, IBV_SEND_SIGNALED, IBV_WC_RECV_RDMA_WITH_IMM, IBV_WC_WITH_IMM
cdef Py_ssize_t _ONE_PACKET, _SGE, _SEND_WR, _RECV_WR, _WC, _ADDRESS, _LENGTH, _LKEY
cdef Py_ssize_t _WR_ID, _NEXT, _SG_LIST, _NUM_SGE
cdef Py_ssize_t _OPCODE, _FLAGS, _IMMEDIATE, _REMOTE, _RKEY, _OPERAND, _SWAP, _ATOMIC_RKEY
cdef Py_ssize_t _WC_ID, _WC_STATUS, _WC_OPCODE, _WC_ERROR, _WC_LENGTH, _WC_IMMEDIATE, _WC_FLAGS

@cython.final
cdef class Block:
    cdef readonly uintptr_t address
    cdef readonly object view
    cdef uint64_t[::1] words
    cdef uint32_t[::1] halves

@cython.final
cdef class Chain:
    cdef Block block
    cdef Operation last
    cdef Py_ssize_t last_at

@cython.final
cdef class Poster:
    cdef object _context, _refuse, _inline
    cdef set _never_inline
    cdef uintptr_t _address, _post_send, _post_recv
    cdef Py_ssize_t _max_inline, _follower_at, _refused_at
    cdef bint _follows_reads
    cdef tuple _no_segments
    cdef Block _scratch

    cpdef post(self, uint64_t wr_id, Operation operation, bint signalled, bint interim=*)
    cpdef send_inline(self, uint64_t wr_id, header, payload, bint signalled)
    @cython.locals(operation=Operation, block=Block)
    cpdef Chain encode(self, uint64_t first_wr_id, operations)
    cpdef post_chain(self, Chain chain, bint interim=*)
    cpdef post_receive(self, uint64_t wr_id, tuple segments)
    cdef _pack_head(self, Block block, Py_ssize_t at, uint64_t wr_id, Py_ssize_t elements_at, Py_ssize_t end)
    cdef Py_ssize_t _pack_element(self, Block block, Py_ssize_t at, uint64_t address, Py_ssize_t length, uint32_t lkey)
    @cython.locals(segment=Segment)
    cdef Py_ssize_t _pack_segments(self, Block block, Py_ssize_t at, tuple segments)
    cdef Py_ssize_t _pack(self, Block block, Py_ssize_t at, uint64_t wr_id, Operation operation)
    @cython.locals(segment=Segment)
    cdef bint _may_inline(self, Operation operation)
    cdef Py_ssize_t _repeat(self, Block block, Py_ssize_t at, Py_ssize_t row, Operation pages)
    cdef _end_chain(self, Block block, Py_ssize_t at, bint signalled)
    @cython.locals(last=Segment, end=uint64_t, size=Py_ssize_t)
    cdef _follow_read(self, Block block, Py_ssize_t at, Operation read)
    cdef _submit(self, uintptr_t function, Block block)

@cython.final
cdef class Events:
    cdef readonly dict queues
    cdef readonly set armed
    cdef public object on_error
    cdef object _name
    cdef uintptr_t _address, _get_event
    cdef Block _out

    @cython.locals(queue=Entries)
    cpdef list get(self)

@cython.final
cdef class Entries:
    cdef readonly int room
    cdef readonly Block block
    cdef public object reported_as, on_poll_error, on_arm_error
    cdef public int unacknowledged, acknowledge_at
    cdef Events _events
    cdef object _name, _refuse
    cdef uintptr_t _address, _notify, _poll_cq

    cpdef int fill(self, int most) except? -99
    @cython.locals(immediate=object)
    cpdef tuple decode(self, Py_ssize_t position)
