"""The declarations, constants and packed formats agree with rdma-core's headers."""

import os
import re
import shutil
import struct
import subprocess

import pytest

from anyrdma import lowlevel
from anyrdma._model import operations
from anyrdma._model.completions import WorkStatus
from anyrdma._model.provider import Access
from anyrdma._verbs.objects import abi, library
from anyrdma._verbs.objects.connection_manager import SOCKADDR_IN, SOCKADDR_IN6

INCLUDES = """
#include <stddef.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
"""

# Only the leading members of these are declared.
PREFIXES = {
    "ibv_device",
    "ibv_cq_ex",
    "ibv_cq_init_attr_ex",
    "ibv_qp_ex",
    "ibv_qp_init_attr_ex",
    "ibv_port_attr",
    "rdma_addr",
    "rdma_route",
    "rdma_cm_id",
}

FORMATS = [
    (SOCKADDR_IN, "sockaddr_in", "sin_family sin_port sin_addr"),
    (SOCKADDR_IN6, "sockaddr_in6", "sin6_family sin6_port sin6_addr sin6_scope_id"),
]


def unavailable(reason):
    if os.environ.get("RDMA_LAB") == "1" or os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


@pytest.fixture(scope="module")
def disagreements():
    """Return a function that gives the compiler's complaints about {C expression: value}."""
    compiler = shutil.which("cc") or shutil.which("gcc") or shutil.which("clang")
    if compiler is None:
        unavailable("there is no C compiler (cc, gcc or clang)")

    def compile_claims(claims):
        source = INCLUDES + "".join(
            f'_Static_assert(({expression}) == {value}, "{expression} is not {value}");\n'
            for expression, value in claims.items()
        )
        command = [compiler, "-fsyntax-only", "-x", "c", "-"]
        result = subprocess.run(command, input=source, capture_output=True, text=True)
        return result.stderr if result.returncode else ""

    if compile_claims({}):
        unavailable("rdma-core's headers are missing (libibverbs-dev and librdmacm-dev)")
    return compile_claims


def member_claims(name, path, offset, size):
    claims = {f"offsetof(struct {name}, {path})": offset}
    if size is not None:
        claims[f"sizeof(((struct {name} *)0)->{path})"] = size
    return claims


def declared_members(ffi, ctype, prefix="", base=0):
    for member, field in ctype.fields:
        if member.startswith("_unused"):
            continue
        partial = field.type.cname.removeprefix("struct ") in PREFIXES
        yield prefix + member, base + field.offset, None if partial else ffi.sizeof(field.type)
        if field.type.kind == "union" or "$" in field.type.cname:
            yield from declared_members(ffi, field.type, f"{prefix}{member}.", base + field.offset)


def test_a_wrong_claim_is_noticed(disagreements):
    assert "is not 17" in disagreements({"sizeof(struct ibv_sge)": 17})


def test_declared_structures_have_the_real_sizes_and_offsets(disagreements):
    ffi = library.declarations()
    claims = {}
    for name in ffi.list_types()[1]:
        ctype = ffi.typeof(f"struct {name}")
        if ctype.fields is None or name == "verbs_context":
            continue
        relation = ">=" if name in PREFIXES else "=="
        claims[f"sizeof(struct {name}) {relation} {ffi.sizeof(ctype)}"] = 1
        for path, offset, size in declared_members(ffi, ctype):
            claims |= member_claims(name, path, offset, size)
    assert "offsetof(struct ibv_context_ops, post_send)" in claims
    assert "offsetof(struct rdma_cm_event, param.conn)" in claims
    assert "offsetof(struct ibv_send_wr, wr.ud.remote_qkey)" in claims
    assert not disagreements(claims)


def test_the_table_of_extended_verbs_agrees_when_counted_from_its_end(disagreements):
    ffi = library.declarations()
    ctype = ffi.typeof("struct verbs_context")
    claims = {
        f"sizeof({ctype.cname}) - offsetof({ctype.cname}, {path})": ffi.sizeof(ctype) - offset
        for path, offset, _ in declared_members(ffi, ctype)
    }
    assert len(claims) == 4
    assert not disagreements(claims)


def test_packed_formats_put_each_member_in_its_real_place(disagreements):
    claims = {}
    for layout, name, members in FORMATS:
        claims[f"sizeof(struct {name}) == {layout.size}"] = 1
        places, seen = [], ""
        for code in re.findall(r"\d*\D", layout.format):
            seen += code
            if not code.endswith("x"):
                size = struct.calcsize(code)
                places.append((struct.calcsize(seen) - size, size))
        for path, (offset, size) in zip(members.split(), places, strict=True):
            for expression, value in member_claims(name, path, offset, size).items():
                claims[f"{expression} == {value}"] = 1
    assert not disagreements(claims)


def test_the_members_of_the_data_path_are_in_their_real_places(disagreements):
    claims = {f"sizeof(struct {name})": size for name, size in abi.SIZES.items()}
    for name, members in abi.MEMBERS.items():
        for path, (offset, size) in members.items():
            claims |= member_claims(name, path, offset, size)
    remote_address, _ = abi.MEMBERS["ibv_send_wr"]["wr.atomic.remote_addr"]
    claims |= member_claims("ibv_send_wr", "wr.rdma.remote_addr", remote_address, 8)
    assert not disagreements(claims)


def test_constants_and_enums_have_the_real_values(disagreements):
    claims = {name: value for name, value in vars(abi).items() if re.match("IBV_|RDMA_", name)}
    for prefix, members in [
        ("RDMA_CM_EVENT_", lowlevel.CmEventType),
        ("IBV_EVENT_", lowlevel.AsyncEventType),
        ("IBV_ACCESS_", Access),
        ("IBV_WC_", WorkStatus),
        ("IBV_WC_", lowlevel.Opcode),
        ("IBV_WC_", lowlevel.CompletionFlags),
        ("IBV_QPT_", lowlevel.QueuePairType),
        ("IBV_QPS_", lowlevel.QueuePairState),
    ]:
        claims |= {prefix + member.name: member.value for member in members}
    assert not disagreements(claims)
    claims = {
        "IBV_WR_RDMA_WRITE": operations.WRITE,
        "IBV_WR_RDMA_WRITE_WITH_IMM": operations.WRITE_WITH_IMMEDIATE,
        "IBV_WR_SEND": operations.SEND,
        "IBV_WR_SEND_WITH_IMM": operations.SEND_WITH_IMMEDIATE,
        "IBV_WR_RDMA_READ": operations.READ,
        "IBV_WR_ATOMIC_CMP_AND_SWP": operations.COMPARE_SWAP,
        "IBV_WR_ATOMIC_FETCH_AND_ADD": operations.FETCH_ADD,
    }
    assert not disagreements(claims)
