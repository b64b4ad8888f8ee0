"""What holds for the whole table of a queue pair's states."""

import pytest

from anyrdma._core.connections.states import TRANSITIONS, State, Trigger

each_state = pytest.mark.parametrize("state", State, ids=lambda state: state.name)


def after(state, *triggers):
    for trigger in triggers:
        state = TRANSITIONS[state].get(trigger, state)
    return state


def successors(state):
    """Return the states that one or more transitions lead to."""
    found = set()
    fresh = {state}
    while fresh := {new for old in fresh for new in TRANSITIONS[old].values()} - found:
        found |= fresh
    return found


def test_every_state_has_a_row_and_can_be_reached():
    assert set(TRANSITIONS) == set(State) == {State.CONNECTING} | successors(State.CONNECTING)


@each_state
def test_closing_and_destroying_lead_to_closed_in_either_order(state):
    assert after(state, Trigger.CLOSE, Trigger.DESTROY) is State.CLOSED
    assert after(state, Trigger.DESTROY, Trigger.CLOSE) is State.CLOSED


@each_state
def test_no_state_comes_twice(state):
    assert state not in successors(state)


@each_state
def test_nothing_is_undone(state):
    for later in successors(state):
        assert later.closed >= state.closed
        assert later.ended >= state.ended
        assert later.connecting <= state.connecting
        assert (later.failing or later.ended) >= state.failing
    assert bool(successors(state)) == (state is not State.CLOSED)


@each_state
@pytest.mark.parametrize("trigger", Trigger, ids=lambda trigger: trigger.name)
def test_only_closing_closes_and_only_destroying_ends(state, trigger):
    assert after(state, trigger).closed == (state.closed or trigger is Trigger.CLOSE)
    assert after(state, trigger).ended == (state.ended or trigger is Trigger.DESTROY)


@each_state
def test_a_fault_is_heeded_until_the_end_and_a_flush_only_once_connected(state):
    assert after(state, Trigger.FAIL).failing == (not state.ended)
    assert after(state, Trigger.FLUSH).failing == (not state.ended and not state.connecting)
