import click
import pytest

from anyrdma._cli.bench.command import bench
from anyrdma._cli.parameters import AddressType, SecondsType, SizeType

ADDRESS, SIZE, SECONDS = AddressType(7174), SizeType(), SecondsType()


@pytest.mark.parametrize(
    ("typed", "host", "port"),
    [
        ("localhost", "localhost", 7174),
        (" LocalHost:80\r\n", "LocalHost", 80),
        ("127.0.0.1:0", "127.0.0.1", 0),
        ("::1", "::1", 7174),
        ("[::1]", "::1", 7174),
        ("[::1]:65535", "::1", 65535),
        ("[FE80::1%eth0]:9", "FE80::1%eth0", 9),
        (":9", "", 9),
        ("*:9", "", 9),
        ("9000", "", 9000),
        ("rdma://node2:9", "node2", 9),
        ("'RDMA://[::1]/'", "::1", 7174),
    ],
)
def test_an_address_splits_into_host_and_port(typed, host, port):
    assert ADDRESS(typed) == (host, port)


def test_an_address_prints_as_it_can_be_typed():
    assert [str(ADDRESS(host)) for host in ("::1", "a")] == ["[::1]:7174", "a:7174"]


@pytest.mark.parametrize(
    "typed",
    ["", "a:", "a:b", "a:65536", "a:-1", "[::1", "[::1]9", "a:1:2", "a b", "a..b", "127.0.1", "²"],
)
def test_a_malformed_address_is_refused(typed):
    with pytest.raises(click.BadParameter):
        ADDRESS(typed)


@pytest.mark.parametrize("typed", ["::1%eth0]:7", "fe80::1%eth0:7", "[fe80::1%eth0 ]:7"])
def test_a_slip_is_not_taken_for_part_of_an_interface_name(typed):
    with pytest.raises(click.BadParameter):
        ADDRESS(typed)


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        ("4096", 4096),
        ("64B", 64),
        ("64k", 65536),
        ("64KB", 65536),
        (" 64 kib ", 65536),
        ("1MiB", 2**20),
        ("1Mi", 2**20),
        ("1.5m", 3 * 2**19),
        ("2G", 2**31),
    ],
)
def test_size_units_are_powers_of_1024(typed, size):
    assert SIZE(typed) == size


@pytest.mark.parametrize(
    "typed", ["", "k", "0", "-1", "1.5", "1,024", "1.000", "3G", "1x", "1ib", "nan"]
)
def test_a_bad_size_is_refused_and_quoted(typed):
    with pytest.raises(click.BadParameter, match=repr(typed)):
        SIZE(typed)


@pytest.mark.parametrize(
    ("typed", "seconds"), [(".2", 0.2), ("5S", 5), ("200 ms", 0.2), ("50us", 5e-5)]
)
def test_a_time_is_in_seconds_unless_it_has_a_unit(typed, seconds):
    assert SECONDS(typed) == seconds


@pytest.mark.parametrize("typed", ["", "0", "-1", "nan", "inf", "5m"])
def test_a_bad_time_is_refused(typed):
    with pytest.raises(click.BadParameter):
        SECONDS(typed)


def parsed(*arguments):
    return bench.make_context("bench", list(arguments)).params


@pytest.mark.parametrize(
    "typed", ["-S65,536", "-S1,048,576", "-S64,8,192", "-S1,024k", "-S100,200", "-d1,024"]
)
def test_a_number_with_separators_is_not_taken_for_a_list(typed):
    with pytest.raises(click.BadParameter, match="one number or two"):
        parsed(typed)


@pytest.mark.parametrize(
    ("typed", "sizes"),
    [("64,128,256", [64, 128, 256]), ("100, 200", [100, 200]), ("'64,100k'", [64, 102400])],
)
def test_a_list_that_leaves_no_doubt_is_taken(typed, sizes):
    assert parsed("-S", typed)["sizes"] == sizes


@pytest.mark.parametrize(("typed", "provider"), [('"Soft"\r', "soft"), ("''", "auto")])
def test_the_providers_variable_may_be_quoted(monkeypatch, typed, provider):
    monkeypatch.setenv("ANYRDMA_PROVIDER", typed)
    assert parsed()["provider"] == provider
