"""Exceptions fit the handlers that people already have, and cross processes."""

import errno
import pickle

import anyio

from anyrdma import ConnectionRejectedError, RdmaError, SendWorkRequest, WorkError, WorkStatus


def test_a_work_error_is_a_broken_resource_and_pickles_without_its_request():
    error = WorkError("refused", WorkStatus.REM_ACCESS_ERR, SendWorkRequest(()))
    copy = pickle.loads(pickle.dumps(error))
    assert (str(copy), copy.status, copy.request) == ("refused", WorkStatus.REM_ACCESS_ERR, None)
    for base in (anyio.BrokenResourceError, RdmaError, OSError):
        assert isinstance(copy, base)


def test_a_rejection_is_a_refusal_and_pickles_with_its_private_data():
    copy = pickle.loads(pickle.dumps(ConnectionRejectedError("rejected", b"why")))
    assert isinstance(copy, ConnectionRefusedError)
    assert (copy.errno, copy.strerror, copy.private_data) == (
        errno.ECONNREFUSED,
        "rejected",
        b"why",
    )


def test_an_unknown_status_is_a_general_error_with_an_explanation():
    assert WorkStatus(999) is WorkStatus.GENERAL_ERR
    assert "kernel log" in WorkStatus(999).explanation
