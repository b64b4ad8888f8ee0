"""Constants of the C headers, and the layouts of the structures that every message uses."""

from typing import Final

IBV_TRANSPORT_IB: Final = 0
IBV_TRANSPORT_IWARP: Final = 1
IBV_ATOMIC_NONE: Final = 0
IBV_FORK_DISABLED: Final = 0
IBV_EVENT_COMM_EST: Final = 4
IBV_QP_STATE: Final = 1
IBV_QP_ACCESS_FLAGS: Final = 1 << 3
IBV_QP_PKEY_INDEX: Final = 1 << 4
IBV_QP_PORT: Final = 1 << 5
IBV_QP_QKEY: Final = 1 << 6
IBV_QP_AV: Final = 1 << 7
IBV_QP_PATH_MTU: Final = 1 << 8
IBV_QP_TIMEOUT: Final = 1 << 9
IBV_QP_RETRY_CNT: Final = 1 << 10
IBV_QP_RNR_RETRY: Final = 1 << 11
IBV_QP_RQ_PSN: Final = 1 << 12
IBV_QP_MAX_QP_RD_ATOMIC: Final = 1 << 13
IBV_QP_MIN_RNR_TIMER: Final = 1 << 15
IBV_QP_SQ_PSN: Final = 1 << 16
IBV_QP_MAX_DEST_RD_ATOMIC: Final = 1 << 17
IBV_QP_DEST_QPN: Final = 1 << 20
IBV_SEND_FENCE: Final = 1
IBV_SEND_SIGNALED: Final = 2
IBV_SEND_SOLICITED: Final = 4
IBV_SEND_INLINE: Final = 8
IBV_WC_WITH_IMM: Final = 2
IBV_WC_RECV_RDMA_WITH_IMM: Final = 129
IBV_ACCESS_MW_BIND: Final = 1 << 4
IBV_MW_TYPE_2: Final = 2
IBV_SRQ_LIMIT: Final = 2
IBV_WR_RDMA_WRITE: Final = 0
IBV_WR_RDMA_WRITE_WITH_IMM: Final = 1
IBV_WR_SEND: Final = 2
IBV_WR_SEND_WITH_IMM: Final = 3
IBV_WR_RDMA_READ: Final = 4
IBV_WR_ATOMIC_CMP_AND_SWP: Final = 5
IBV_WR_ATOMIC_FETCH_AND_ADD: Final = 6
IBV_WR_LOCAL_INV: Final = 7
IBV_WR_BIND_MW: Final = 8
IBV_WR_SEND_WITH_INV: Final = 9
IBV_QP_EX_WITH_RDMA_WRITE: Final = 1 << IBV_WR_RDMA_WRITE
IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM: Final = 1 << IBV_WR_RDMA_WRITE_WITH_IMM
IBV_QP_EX_WITH_SEND: Final = 1 << IBV_WR_SEND
IBV_QP_EX_WITH_SEND_WITH_IMM: Final = 1 << IBV_WR_SEND_WITH_IMM
IBV_QP_EX_WITH_RDMA_READ: Final = 1 << IBV_WR_RDMA_READ
IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP: Final = 1 << IBV_WR_ATOMIC_CMP_AND_SWP
IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD: Final = 1 << IBV_WR_ATOMIC_FETCH_AND_ADD
IBV_QP_EX_WITH_LOCAL_INV: Final = 1 << IBV_WR_LOCAL_INV
IBV_QP_EX_WITH_BIND_MW: Final = 1 << IBV_WR_BIND_MW
IBV_QP_EX_WITH_SEND_WITH_INV: Final = 1 << IBV_WR_SEND_WITH_INV
IBV_QP_INIT_ATTR_PD: Final = 1
IBV_QP_INIT_ATTR_SEND_OPS_FLAGS: Final = 1 << 6
IBV_WC_EX_WITH_BYTE_LEN: Final = 1
IBV_WC_EX_WITH_IMM: Final = 1 << 1
IBV_WC_EX_WITH_QP_NUM: Final = 1 << 2
IBV_WC_EX_WITH_SRC_QP: Final = 1 << 3
IBV_WC_EX_WITH_SLID: Final = 1 << 4
IBV_WC_EX_WITH_COMPLETION_TIMESTAMP: Final = 1 << 7
IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK: Final = 1 << 11
IBV_QPF_GRH_REQUIRED: Final = 1
IBV_PATH_FLAG_GMP: Final = 1
IBV_PATH_FLAG_PRIMARY: Final = 1 << 1
IBV_PATH_FLAG_BIDIRECTIONAL: Final = 1 << 3 | 1 << 5
RDMA_PS_TCP: Final = 0x106
RDMA_OPTION_ID: Final = 0
RDMA_OPTION_ID_TOS: Final = 0
RDMA_OPTION_ID_REUSEADDR: Final = 1
RDMA_OPTION_ID_AFONLY: Final = 2
RDMA_OPTION_ID_ACK_TIMEOUT: Final = 3
RDMA_OPTION_IB: Final = 1
RDMA_OPTION_IB_PATH: Final = 1

SIZES: Final = {"ibv_sge": 16, "ibv_send_wr": 128, "ibv_recv_wr": 32, "ibv_wc": 48}
_REQUEST: Final = {"wr_id": (0, 8), "next": (8, 8), "sg_list": (16, 8), "num_sge": (24, 4)}
#: The offset and the size, in bytes, of each member that ``data_path.py`` reads or writes.
MEMBERS: Final = {
    "ibv_sge": {"addr": (0, 8), "length": (8, 4), "lkey": (12, 4)},
    "ibv_recv_wr": _REQUEST,
    "ibv_send_wr": {
        **_REQUEST,
        "opcode": (28, 4),
        "send_flags": (32, 4),
        "imm_data": (36, 4),
        "wr.atomic.remote_addr": (40, 8),  # And wr.rdma.remote_addr.
        "wr.rdma.rkey": (48, 4),
        "wr.atomic.compare_add": (48, 8),
        "wr.atomic.swap": (56, 8),
        "wr.atomic.rkey": (64, 4),
    },
    "ibv_wc": {
        "wr_id": (0, 8),
        "status": (8, 4),
        "opcode": (12, 4),
        "vendor_err": (16, 4),
        "byte_len": (20, 4),
        "imm_data": (24, 4),
        "wc_flags": (36, 4),
    },
}


def places(struct: str) -> list[int]:
    """Return where each member is, if the structure is seen as an array of that member's type."""
    return [offset // size for offset, size in MEMBERS[struct].values()]
