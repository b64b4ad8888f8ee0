"""Spans and the planning of READs, against a model that lists every byte."""

import random
from typing import NamedTuple

from anyrdma._util.views import Layout
from anyrdma.transfer._loans import planning
from anyrdma.transfer._protocol.spans import MOST_SPANS, Pieces, size_of, skip, split


def bytes_of(spans):
    return [(number, start + n) for number, start, length in spans for n in range(length)]


def addresses_of(spans, places, paging=None):
    found = []
    for (_, start, length), (key, address, packed) in zip(spans, places, strict=True):
        for at in range(start, start + length):
            if packed:
                found.append((key, address + at - start))
            elif paging:
                page, within = divmod(at, paging.page_bytes)
                found.append((key, address + paging.pages[page] + within))
            else:
                found.append((key, address + at))
    return found


def random_spans(chance, size):
    spans = []
    for number in range(chance.randint(1, 4)):
        start = chance.choice([0, chance.randrange(size)])
        spans.append(
            (number, start, chance.choice([size - start, chance.randint(1, size - start)]))
        )
    return spans


def random_places(chance, spans, keys):
    """Some follow on from the one before, so that their READs can be joined."""
    places, address = [], 0
    for _, _, length in spans:
        places.append((chance.choice(keys), address, chance.random() < 0.4))
        address += chance.choice([length, 1000])
    return places


def test_splitting_and_skipping_keep_every_byte_in_its_place():
    chance = random.Random(1)
    for _ in range(200):
        spans = random_spans(chance, 9)
        places = random_places(chance, spans, [1, 2])
        whole, addresses = bytes_of(spans), addresses_of(spans, places)
        assert size_of(spans) == len(whole)
        for size in range(len(whole) + 1):
            head, tail = split(spans, size)
            assert (bytes_of(head), bytes_of(tail)) == (whole[:size], whole[size:])
            assert all(length for _, _, length in head + tail)
            assert addresses_of(tail, skip(spans, places, size)) == addresses[size:]


def test_pieces_yield_every_byte_once_whatever_is_put_back():
    chance = random.Random(2)
    for _ in range(300):
        spans, longest, read = random_spans(chance, 30), chance.randint(1, 40), []
        pieces = Pieces(spans, longest)
        for _ in range(size_of(spans)):
            if piece := pieces.take():
                assert size_of(piece) == min(longest, size_of(spans) - len(read))
                done, rest = split(piece, chance.randint(1, size_of(piece)))
                read += bytes_of(done)
                pieces.put_back(rest)
        assert (read, pieces.take()) == (bytes_of(spans), [])
    assert len(Pieces([(0, 0, 1)] * 2000, 1 << 20).take()) == MOST_SPANS


class Part(NamedTuple):
    """Stands for a region, and for any part of one."""

    key: int
    offset: int = 0
    length: int | None = None

    def scatter(self, offset, length=None):
        return Part(self.key, offset, length)


def read_request(part, remote):
    return [(part, remote.rkey, remote.address)]


class Batcher:
    def read_batch(self, part, offsets, remote, remote_offsets, length):
        return [
            (Part(part.key, part.offset + offset, length), remote.rkey, remote.address + at)
            for offset, at in zip(offsets, remote_offsets, strict=True)
        ]


def random_paging(chance, pages, page):
    order = list(range(pages))
    for _ in range(chance.choice([0, 1, pages])):
        order.insert(chance.randrange(pages), order.pop())
    stride = page + chance.choice([0, 0, 3])
    offsets = [index * stride for index in order]
    return chance.choice([None, *[Layout(0, offsets, (), page, page)] * 2])


def test_planned_reads_bring_each_byte_to_its_place(monkeypatch):
    longest = 12
    monkeypatch.setattr(planning, "_LONGEST_READ", longest)
    monkeypatch.setattr(planning, "ReadWorkRequest", read_request)
    chance = random.Random(3)
    for _ in range(500):
        pages, page = chance.randint(1, 12), chance.choice([1, 3, 4, longest, longest + 1])
        here, there = (random_paging(chance, pages, page) for _ in range(2))
        planner = planning.Planner(*(dict.fromkeys(range(4), end).get for end in (here, there)))
        for _ in range(3):
            spans = random_spans(chance, pages * page)
            local = random_places(chance, spans, [Part(1), Part(2)])
            remote = random_places(chance, spans, [3, 4])
            reads = [
                read for work in planner.plan(Batcher(), spans, local, remote) for read in work
            ]
            assert all(0 < part.length <= longest for part, _, _ in reads)
            moved = [
                ((Part(part.key), part.offset + n), (rkey, address + n))
                for part, rkey, address in reads
                for n in range(part.length)
            ]
            ends = addresses_of(spans, local, here), addresses_of(spans, remote, there)
            assert sorted(moved) == sorted(zip(*ends, strict=True))
