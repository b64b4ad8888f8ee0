"""``Options`` refuses nonsense when it is made."""

from dataclasses import FrozenInstanceError

import pytest

from anyrdma import Options


def test_options_are_frozen_and_keyword_only():
    with pytest.raises(FrozenInstanceError):
        Options().send_depth = 1
    with pytest.raises(TypeError):
        Options(1)


@pytest.mark.parametrize(
    ("field", "least"),
    [
        ("send_depth", 1),
        ("receive_depth", 1),
        ("receive_buffers", 0),
        ("max_message_size", 1),
        ("max_reads", 1),
        ("max_elements", 1),
        ("backlog", 1),
        ("stream_buffer_size", 32 * 1024),
        ("stream_window", 64 * 1024),
    ],
)
def test_counts_are_integers_in_a_range(field, least):
    assert getattr(Options(**{field: least}), field) == least
    for value in (least - 1, 2**40):
        with pytest.raises(ValueError, match=field):
            Options(**{field: value})
    for value in (float(least), "1", True):
        with pytest.raises(TypeError, match=field):
            Options(**{field: value})


@pytest.mark.parametrize(
    "field", ["close_timeout", "keepalive", "connect_timeout", "handshake_timeout"]
)
def test_times_are_positive_numbers(field):
    assert getattr(Options(**{field: 0.5}), field) == 0.5
    for value in (-1, float("nan")):
        with pytest.raises(ValueError, match=field):
            Options(**{field: value})
    with pytest.raises(TypeError, match=field):
        Options(**{field: "1"})


def test_only_some_settings_can_be_turned_off():
    Options(keepalive=None, close_timeout=0)
    with pytest.raises(TypeError, match="close_timeout"):
        Options(close_timeout=None)
    with pytest.raises(ValueError, match="keepalive"):
        Options(keepalive=0)


def test_receive_buffers_must_fit_the_queue():
    Options(receive_buffers=4, receive_depth=4)
    with pytest.raises(ValueError, match="raise receive_depth"):
        Options(receive_buffers=5, receive_depth=4)
