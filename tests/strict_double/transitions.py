"""The changes of state that ``ibv_modify_qp`` allows, and the attributes that each takes."""

import errno

from anyrdma._model.addresses import MTUS
from anyrdma._verbs.objects import abi
from anyrdma._verbs.objects.queue_states import QueuePairState as State

from .gids import GIDS
from .native import ffi

BITS = {
    "qp_access_flags": abi.IBV_QP_ACCESS_FLAGS,
    "pkey_index": abi.IBV_QP_PKEY_INDEX,
    "port_num": abi.IBV_QP_PORT,
    "qkey": abi.IBV_QP_QKEY,
    "ah_attr": abi.IBV_QP_AV,
    "path_mtu": abi.IBV_QP_PATH_MTU,
    "timeout": abi.IBV_QP_TIMEOUT,
    "retry_cnt": abi.IBV_QP_RETRY_CNT,
    "rnr_retry": abi.IBV_QP_RNR_RETRY,
    "rq_psn": abi.IBV_QP_RQ_PSN,
    "max_rd_atomic": abi.IBV_QP_MAX_QP_RD_ATOMIC,
    "min_rnr_timer": abi.IBV_QP_MIN_RNR_TIMER,
    "sq_psn": abi.IBV_QP_SQ_PSN,
    "max_dest_rd_atomic": abi.IBV_QP_MAX_DEST_RD_ATOMIC,
    "dest_qp_num": abi.IBV_QP_DEST_QPN,
}
# The attributes that each change needs, and those that it may have besides. See ibv_modify_qp(3).
_CHANGES = {
    (State.RESET, State.INIT): ({"pkey_index", "port_num", "qp_access_flags"}, set()),
    (State.INIT, State.INIT): (set(), {"pkey_index", "port_num", "qp_access_flags"}),
    (State.INIT, State.RTR): (
        {"ah_attr", "path_mtu", "dest_qp_num", "rq_psn", "max_dest_rd_atomic", "min_rnr_timer"},
        {"pkey_index", "qp_access_flags"},
    ),
    (State.RTR, State.RTS): (
        {"sq_psn", "max_rd_atomic", "timeout", "retry_cnt", "rnr_retry"},
        {"qp_access_flags", "min_rnr_timer"},
    ),
    (State.RTS, State.RTS): (set(), {"qp_access_flags", "min_rnr_timer"}),
}


def modify(queue_pair, raw, mask):
    """Return an errno, or 0."""
    adapter = queue_pair.adapter
    state = State(raw.qp_state) if mask & abi.IBV_QP_STATE else queue_pair.state
    given = {name: getattr(raw, name) for name, bit in BITS.items() if mask & bit}
    if state is State.ERR and not given:
        queue_pair.fail()
        return 0
    if queue_pair.broken:
        # That is no breach, since the caller cannot know when a queue pair fails.
        return errno.EINVAL
    needed, optional = _CHANGES.get((queue_pair.state, state), ({None}, set()))
    valid = needed <= given.keys() <= needed | optional and _within(adapter.limits, given)
    change = f"ibv_modify_qp from {queue_pair.state.name} to {state.name} with {sorted(given)}"
    if not adapter.require(valid and not adapter.iwarp, change):
        return errno.EINVAL
    if (path := given.pop("ah_attr", None)) is not None:
        if not adapter.require(path.is_global and path.grh.sgid_index in GIDS, "no source GID"):
            return errno.EINVAL
        if ffi.buffer(path.grh.dgid)[:] not in (gid for gid, _ in GIDS.values()):
            return errno.ENETUNREACH
        # The caller's structure does not outlive the call.
        given["ah_attr"] = {
            "grh": {"sgid_index": path.grh.sgid_index, "traffic_class": path.grh.traffic_class},
            "sl": path.sl,
            "is_global": 1,
        }
    queue_pair.enter(state, **given)
    return 0


def _within(limits, given):
    reads = max(given.get("max_rd_atomic", 0), given.get("max_dest_rd_atomic", 0))
    return reads <= limits.max_qp_rd_atom and MTUS[given.get("path_mtu", 1) - 1] <= limits.mtu
