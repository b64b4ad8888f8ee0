"""The connector's workers with no engine, for more combinations than engines have time for."""

import json
import time
from itertools import count, product

import pytest
import torch
from engines import until
from vllm import SamplingParams
from vllm.v1.request import Request

from anyrdma import transfer
from anyrdma.vllm._borrowing import Load
from anyrdma.vllm._cache import Cache
from anyrdma.vllm._connector import Settings, _digest_of
from anyrdma.vllm._protocol import Lease, Message, Rank, Ticket
from anyrdma.vllm._worker import Orders, Worker

LAYERS, BLOCKS, TOKENS, CONTENT = "ab", 8, 16, 64


def wait_for(worker, outcome):
    return until(lambda: getattr(results := worker.results(), outcome) and results, 10)


def has_loaded(worker):
    return not wait_for(worker, "finished_recving").failed_recving


class Workers:
    """One engine's. Each has its own copy of its heads of ``whole``."""

    def __init__(self, size=1, heads=2, *, tokens_first=False, lease=60, timeout=60, traits=None):
        self.whole = {name: torch.rand(BLOCKS, 1, heads, TOKENS, CONTENT) for name in LAYERS}
        self.all, self.caches, self.heads = [], [], []
        self._serials = count(1)
        for number in range(size):
            # This is how vLLM deals heads out, or repeats them where it has more ranks.
            if size > heads:
                own = [number // (size // heads)]
            else:
                own = list(range(heads))[number * (heads // size) :][: heads // size]
            layers = {name: layer[:, :, own] for name, layer in self.whole.items()}
            if tokens_first:
                layers = {
                    name: layer.transpose(2, 3).contiguous().transpose(2, 3)
                    for name, layer in layers.items()
                }
            self.heads.append(own)
            self.caches.append(Cache(layers, Rank(number, size), heads, traits or {}))
            self.all.append(Worker(self.caches[-1], "127.0.0.1", 0, lease, timeout))
            self.all[-1].pin()

    def order(self, **orders):
        for worker in self.all:
            worker.carry_out(Orders(**orders))

    def ticket(self):
        lease = Lease("request", next(self._serials), 3 * TOKENS)
        return Ticket(lease, tuple(worker.address for worker in self.all))

    def lend(self):
        ticket = self.ticket()
        self.order(leases={ticket.lease: [5, 1, 6]})
        return ticket

    def load(self, ticket):
        self.order(claims={"request": ticket}, loads={"request": Load(1, [7, 2])})

    def has_loaded(self):
        return sum(map(has_loaded, self.all)) == len(self.all)

    def wait_until_free(self):
        for worker in self.all:
            wait_for(worker, "finished_sending")

    def close(self):
        for worker in self.all:
            worker.close()


@pytest.fixture
def workers():
    made = []

    def workers(*arguments, **keywords):
        made.append(Workers(*arguments, **keywords))
        return made[-1]

    yield workers
    for each in made:
        each.close()


@pytest.mark.parametrize(
    ("heads", "prefill_size", "decode_size"),
    [*product([1, 2, 4], [1, 2, 4], [1, 2, 4]), (6, 2, 3), (6, 3, 2)],
)
def test_each_rank_gets_its_heads_once(workers, heads, prefill_size, decode_size, monkeypatch):
    monkeypatch.setenv("ANYRDMA_SHARED_MEMORY", str(heads % 2))
    prefill = workers(prefill_size, heads, tokens_first=heads == 4)
    decode = workers(decode_size, heads, tokens_first=decode_size == 2)
    decode.load(prefill.lend())
    assert decode.has_loaded()
    prefill.wait_until_free()
    for worker, cache, own in zip(decode.all, decode.caches, decode.heads, strict=True):
        for name in LAYERS:
            expected = decode.whole[name].clone()
            expected[[7, 2]] = prefill.whole[name][[1, 6]]
            assert torch.equal(cache.layers[name], expected[:, :, own])
        assert worker.statistics().bytes_read == len(LAYERS) * 2 * len(own) * TOKENS * CONTENT * 4


def test_decode_may_come_before_prefills_workers_have_heard_of_the_lease(workers):
    prefill, decode = workers(), workers()
    decode.load(ticket := prefill.ticket())
    until(lambda: prefill.all[0].statistics().peers)
    prefill.order(leases={ticket.lease: [5, 1, 6]})
    assert decode.has_loaded()


def test_a_request_that_waits_at_decode_keeps_its_lease(workers, caplog):
    # Prefill's second rank repeats the head, so nothing is read from it.
    prefill, decode = workers(2, 1, lease=2), workers(1, 1, timeout=2)
    decode.order(claims={"request": prefill.lend()})
    time.sleep(3)
    decode.order(loads={"request": Load(0, [0, 1, 2])})
    assert decode.has_loaded()
    prefill.wait_until_free()
    assert "freeing the blocks" not in caplog.text


def test_a_request_that_is_aborted_while_it_waits_frees_prefill(workers):
    prefill, decode = workers(2), workers()
    decode.order(claims={"request": prefill.lend()}, drops=["request"])
    prefill.wait_until_free()
    assert not decode.all[0].results().finished_recving


def test_prefill_waits_for_each_of_decodes_ranks(workers):
    prefill, decode = workers(), workers(2)
    decode.order(claims={"request": prefill.lend()})
    early, late = decode.all
    for worker in early, late:
        assert not prefill.all[0].results().finished_sending
        worker.carry_out(Orders(loads={"request": Load(0, [0])}))
        assert has_loaded(worker)
    prefill.wait_until_free()


def test_a_decode_that_stops_part_way_loses_its_lease_and_reads_nothing(workers):
    prefill = workers(lease=2)
    with transfer.open_blocking_agent("127.0.0.1") as agent:
        address = prefill.all[0].address
        peer, lease = agent.connect(address.host, address.port), prefill.lend().lease
        peer.call(Message(False, address.instance, lease, Rank(0, 1)).encode())
        offer = peer.fetch(lease.name)
        prefill.wait_until_free()
        with pytest.raises(transfer.WithdrawnError):
            offer.read()


def test_a_ticket_means_nothing_to_a_prefill_that_has_restarted(workers, caplog):
    prefill, decode = workers(), workers()
    ticket = prefill.lend()
    decode.load(ticket._replace(workers=(ticket.workers[0]._replace(instance="former"),)))
    assert not decode.has_loaded()
    assert "it has restarted" in caplog.text


def test_a_ticket_cannot_promise_more_tokens_than_were_computed(workers):
    prefill, decode = workers(), workers()
    ticket = prefill.lend()
    decode.load(ticket._replace(lease=ticket.lease._replace(tokens=ticket.lease.tokens + 1)))
    assert not decode.has_loaded()


def test_prompts_that_are_embeddings_are_told_apart():
    one, other = torch.rand(2, 5, 8, dtype=torch.bfloat16)
    digests = [
        _digest_of(Request("request", None, SamplingParams(), None, prompt_embeds=embeds), 5)
        for embeds in (one, one.clone(), other)
    ]
    assert digests[0] == digests[1] != digests[2]


def test_another_model_is_refused_and_frees_prefill(workers, caplog):
    prefill, decode = workers(traits={"the model": "a"}), workers(traits={"the model": "b"})
    decode.load(prefill.lend())
    assert not decode.has_loaded()
    assert "the model is a at prefill and b at decode" in caplog.text
    assert decode.all[0].statistics().bytes_read == 0
    prefill.wait_until_free()


def test_the_secret_is_needed_and_is_not_in_the_ticket(workers, monkeypatch, caplog):
    monkeypatch.setenv("ANYRDMA_SECRET", "prefill's own")
    ticket = workers().lend()
    text = json.dumps(ticket.as_params())
    assert "prefill's own" not in text
    assert Ticket.from_params(json.loads(text)) == ticket
    monkeypatch.setenv("ANYRDMA_SECRET", "another")
    (decode := workers()).load(ticket)
    assert not decode.has_loaded()
    assert any("cannot load" in line and "secret" in line for line in caplog.messages)


def test_loads_go_on_after_the_cache_has_been_unpinned_and_pinned_again(workers):
    prefill, decode = workers(), workers()
    for worker in *prefill.all, *decode.all:
        pinned = worker.statistics().bytes_registered
        worker.unpin()
        worker.unpin()
        assert worker.statistics().bytes_registered == 0 < pinned
        worker.pin()
        worker.pin()
        assert worker.statistics().bytes_registered == pinned
    decode.load(prefill.lend())
    assert decode.has_loaded()


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ({"secret": "x"}, "has no 'secret', only kv_lease_duration"),
        ({"load_timeout": "5"}, "positive number of seconds"),
        ({"kv_lease_duration": 0}, "positive number of seconds"),
        ({"port": 1 << 16}, "from 0 to 65535"),
    ],
)
def test_a_bad_setting_is_refused(extra, words):
    with pytest.raises(ValueError, match=words):
        Settings.parse(extra)
