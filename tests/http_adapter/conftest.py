import pytest


@pytest.fixture(params=["HTTP/1.1", "HTTP/2"], ids=["http1", "http2"])
def version(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["plain", "tls"])
def tls(request):
    return request.param
