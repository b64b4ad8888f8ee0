"""What can be sent, and what it must be read into."""

import array
import mmap

import anyio
import numpy
import pytest
from stand_in_tensors import CUDA, JaxArray, Parameter, Tensor, bfloat16
from targets import soft_target
from transfer_helpers import KIB, MIB, noise, open_ends

from anyrdma import UnsupportedError
from anyrdma.transfer import DeclinedError, Spec, WithdrawnError

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("pinned", ["neither", "source", "destination", "both"])
async def test_arrays_of_every_size_arrive(agents, target, pinned):
    sizes = [0, 1, 64 * KIB, 64 * KIB + 1, 0, MIB + 3, 100]
    sizes += [] if target.slow else [37 * MIB + 1]
    source = [noise(size, seed) for seed, size in enumerate(sizes)]
    destination = [bytearray(size) for size in sizes]
    async with agents() as ends:
        if pinned in ("source", "both"):
            await ends.sending_agent.register(source)
        if pinned in ("destination", "both"):
            await ends.receiving_agent.register(destination)
        await ends.move(source, destination)
    assert destination == [each.tobytes() for each in source]


async def test_the_end_that_accepted_can_read_too(agents):
    async with agents() as ends:
        turned = ends._replace(sender=ends.receiver, receiver=ends.sender)
        for each in ends, turned:
            assert bytes(await each.move(b"either way")) == b"either way"


@pytest.mark.host
async def test_read_makes_arrays_in_the_same_structure(agents):
    tied = numpy.arange(12, dtype="f4").reshape(3, 4)
    state = {
        "embedding": tied,
        "head": tied,
        "empty": numpy.zeros((0, 5), "i2"),
        "scalar": numpy.float64(2.5),
        "fortran": numpy.asfortranarray(tied),
        "dates": numpy.array(["2020-01-01"], "datetime64[s]"),
        "swapped": numpy.arange(3, dtype=">i4"),
        "words": numpy.array(["né", "b"]),
        "flags": numpy.array([True, False]),
    }
    async with agents() as ends:
        copy = await ends.move(state)
        assert list(copy) == list(state)
        for name, value in state.items():
            numpy.testing.assert_array_equal(copy[name], value, strict=True)
        assert copy["fortran"].flags.f_contiguous
        assert [each.tolist() for each in await ends.move((b"a", array.array("h", [-2])))] == [
            [97],
            [-2],
        ]
        assert await ends.move([]) == []
        assert (
            len(await ends.move(state.values())) == len(await ends.move(iter(state.values()))) == 9
        )
        assert await ends.move({}) == {}
        assert await ends.move(None) is None


@pytest.mark.host
async def test_a_dtype_has_one_name_in_every_library(agents):
    halves = bfloat16((2, 3))
    halves.array[:] = 7
    state = {"h": halves, "p": Parameter(numpy.ones(2, "f4")), "a": array.array("d", [1])}
    async with agents() as ends:
        async with ends.offered(state, b"version 3") as (offer, _):
            assert (offer.header, offer.nbytes) == (b"version 3", 28)
            assert offer.specs == (
                Spec("h", "bfloat16", (2, 3), 12, 2, "C"),
                Spec("p", "float32", (2,), 8, 4, "C"),
                Spec("a", "float64", (1,), 8, 8, "C"),
            )
            bits = await offer.read()
        assert (bits["h"].dtype, bits["h"].tolist()) == ("uint16", [[7] * 3] * 2)
        into = {"a": Tensor(numpy.zeros(1)), "p": numpy.zeros(2, "f4"), "h": bfloat16((2, 3))}
        await ends.move(state, into)
    assert (into["h"].array.sum(), into["p"].sum(), into["a"].array.sum()) == (42, 2, 1)


@pytest.mark.host
async def test_some_of_a_mapping_can_be_read(agents):
    async with agents() as ends:
        some = {"c": bytearray(1), "a": bytearray(1)}
        await ends.move({"a": b"1", "b": b"2", "c": b"3"}, some, partial=True)
    assert some == {"a": b"1", "c": b"3"}


@pytest.mark.host
async def test_values_arrive_whatever_the_strides_at_either_end(agents):
    values = numpy.arange(6, dtype="f4").reshape(2, 3)
    async with agents() as ends:
        for source in values, numpy.asfortranarray(values), Tensor(values.T.copy().T):
            wide = numpy.zeros((2, 6), "f4")
            for destination in numpy.zeros((2, 3), "f4", "F"), wide[:, ::2]:
                assert (await ends.move(source, destination) == values).all()
            assert not wide[:, 1::2].any()


@pytest.mark.host
async def test_nested_arrays_and_plain_values_arrive(agents):
    async with agents() as ends:
        copy = await ends.move({1: b"a", "step": 3, "more": [b"b", [b"c"]]})
    assert (copy[1].tobytes(), copy["step"], copy["more"][1][0].tobytes()) == (b"a", 3, b"c")


SQUARE = numpy.ones((2, 2), "f4")
MISMATCHES = {
    "has dtype float32 in the offer, and int32": {"w": numpy.zeros((2, 2), "i4")},
    r"has shape \(2, 2\) in the offer, and \(4,\)": {"w": numpy.zeros(4, "f4")},
    "'w' is read-only": {"w": numpy.frombuffer(bytes(16), "f4").reshape(2, 2)},
    "the offer lacks 'v'": {"v": numpy.zeros((2, 2), "f4")},
    "the destination lacks 'w'.*partial=True": {},
    "a mapping of arrays, and the destination is a sequence": [numpy.zeros((2, 2), "f4")],
}


@pytest.mark.host
async def test_a_mismatch_moves_nothing_and_leaves_the_offer_open(agents):
    async with agents() as ends, ends.offered({"w": SQUARE}) as (offer, sending):
        for message, wrong in MISMATCHES.items():
            with pytest.raises(ValueError, match=message):
                await offer.read_into(wrong)
        with pytest.raises(ValueError, match="16 bytes, and max_bytes is 15"):
            await offer.read(max_bytes=15)
        assert not sending.ended.is_set()
        assert (await offer.read(max_bytes=16))["w"].tolist() == SQUARE.tolist()
        assert await sending.outcome() is None
        with pytest.raises(anyio.ClosedResourceError, match="already"):
            await offer.read()


@pytest.mark.host
@pytest.mark.parametrize(
    ("header", "arrays", "error", "message"),
    [
        ("text", None, TypeError, "encode it first"),
        (bytes(MIB + 1), None, ValueError, "at most 1048576"),
        (b"", {b"1": b""}, TypeError, "a key of the mapping is a bytes"),
        (b"", {"step": object()}, TypeError, "array 'step': expected a buffer"),
        (b"", [b"", [{1}]], TypeError, "array '1.0': expected a buffer"),
        (b"", "text", TypeError, "not str"),
        (b"", {"n" * 70_000: b""}, ValueError, "65535 bytes"),
    ],
    ids=range(7),
)
async def test_a_mistake_in_sending_harms_nothing(agents, header, arrays, error, message):
    async with agents() as ends:
        with pytest.raises(error, match=message):
            await ends.sender.send(header, arrays)
        await ends.sender.send(bytearray(MIB))
        assert (await ends.receiver.receive()).header == bytes(MIB)


@pytest.mark.host
async def test_no_error_keeps_a_buffer_exported(agents):
    held = []
    async with agents() as ends:
        with mmap.mmap(-1, MIB) as source, mmap.mmap(-1, MIB) as destination:
            with pytest.raises(TypeError) as caught:
                await ends.sender.send(b"", [source, object()])
            held.append(caught)
            async with ends.offered(source) as (offer, sending):
                with pytest.raises(ValueError, match="sequence") as caught:
                    await offer.read_into([destination])
                held.append(caught)
                await offer.decline()
            assert isinstance(sending.error, DeclinedError)
            async with await ends.sending_agent.register(source):
                await ends.move(source, destination)


async def test_gpu_memory_moves_on_a_device_and_soft_refuses_it(agents, target):
    source = Tensor(noise(100), device=CUDA)
    destination = Tensor(numpy.zeros(100, "u1"), device=CUDA)
    async with agents() as ends:
        if target.provider == "soft":
            async with ends.offered(source) as (offer, sending):
                with pytest.raises(WithdrawnError):
                    await offer.read()
            assert isinstance(sending.error, UnsupportedError)
            return
        await ends.move(source, destination)
        assert (destination.array == source.array).all()
        await ends.sending_agent.register(source)
        assert (await ends.move(source) == source.array).all()


@pytest.mark.parametrize(
    "dtype",
    [
        [("id", "i4"), ("score", "f4")],
        numpy.dtype([("flag", "u1"), ("when", "M8[ns]"), ("box", ">f4", (2, 2))], align=True),
        [(("A title", "name"), "U3"), ("inner", [("x", "S2"), ("y", "c8")])],
        {"names": ["b", "a"], "formats": ["u2", "u2"], "offsets": [4, 0], "itemsize": 8},
        ">m8[25s]",
    ],
    ids=["plain", "aligned", "nested", "with gaps", "a duration"],
)
async def test_read_keeps_any_dtype_of_numpys(dtype):
    source = numpy.ones(3, dtype)
    async with open_ends(soft_target()) as ends:
        for records in source, source.view(numpy.recarray):
            copy = await ends.move(records)
            assert (copy.dtype, copy.tobytes()) == (source.dtype, source.tobytes())
            assert copy.dtype.fields == source.dtype.fields


async def test_records_that_numpy_did_not_describe_are_not_taken_for_numbers():
    source = numpy.array([(7, 1.5)], [("id", "i4"), ("score", "f4")])
    async with open_ends(soft_target()) as ends:
        copy = await ends.move(memoryview(source))
    assert (copy.dtype, copy.tobytes()) == ("V8", source.tobytes())


async def test_numpys_numbers_in_nested_state_are_plain_values():
    def state(value):
        group = {"lr": numpy.cos(value), "step": numpy.int32(value), "name": numpy.str_(value)}
        return {"state": {0: numpy.full(2, value)}, "param_groups": [group]}

    async with open_ends(soft_target()) as ends:
        await ends.move(state(1), copy := state(0))
    assert copy["param_groups"] == state(1)["param_groups"]
    assert copy["state"][0].tolist() == [1, 1]


async def test_what_a_transfer_would_spoil_is_refused():
    async with open_ends(soft_target()) as ends:
        with pytest.raises(ValueError, match="mask, which would be lost"):
            await ends.sender.send(b"", numpy.ma.array([1, 2], mask=[0, 1]))
        records = numpy.zeros(2, [("x", "f4"), ("y", "f4"), ("z", "f4")])
        with pytest.raises(ValueError, match="only some of its records' fields"):
            await ends.sender.send(b"", records[["x", "z"]])
        async with ends.offered(JaxArray(noise(8))) as (offer, _):
            with pytest.raises(ValueError, match="read-only"):
                await offer.read_into(JaxArray(numpy.zeros(8, "u1")))
            assert (await offer.read() == noise(8)).all()
