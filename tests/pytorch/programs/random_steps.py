"""The random programs that differential.py runs. A seed stands for a whole program.

Every rank draws the same numbers from a step's ``dice``, so all agree on what to call without
talking. Each step has dice of its own, so a rank that takes no part in one can skip it. Tensors
hold small whole numbers, which no dtype rounds, in whatever order they are added.
"""

import multiprocessing
import random
import re
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

PATIENCE = timedelta(seconds=20)
FLOATS = [torch.float32, torch.float64, torch.bfloat16]
INTEGERS = [torch.uint8, torch.int32, torch.int64]
#: These go in a header, as a loan, and past the limit of a tree.
LENGTHS = [0, 1, 2, 7, 7, 300, 4096, 4097, 10_001, 100_003]


class Rank:
    """One rank's part in a program. ``results`` is what the two back ends must agree on."""

    def __init__(self, seed):
        self.seed, self.rank = seed, dist.get_rank()
        self.is_reference = dist.get_backend() == "gloo"
        self.everyone = list(range(dist.get_world_size()))
        #: The global ranks of each group, and the group.
        self.groups = [(self.everyone, dist.group.WORLD)]
        self.results = {}
        self._unfinished = []
        self._values = torch.Generator().manual_seed(seed * 10 + self.rank)

    def play(self):
        dice = random.Random(self.seed)
        steps = dice.choices(list(STEPS), list(STEPS.values()), k=dice.randint(20, 40))
        for index, step in enumerate([*steps, catch_up, ENDINGS[self.seed % len(ENDINGS)]]):
            self._index, own_dice = index, random.Random(dice.random())
            members, group = own_dice.choice(self.groups)
            if step in FOR_EVERYONE:
                members, group = self.groups[0]
            if self.rank in members:
                self.say(step.__name__, members)
                step(self, own_dice, members, group)

    def say(self, *words):
        """Log what is about to happen, so that a failure comes with the program that led to it."""
        self._doing = " ".join(map(str, [f"{self._index}:", *words]))
        print(self._doing, flush=True)

    def sample(self, length, dtype=torch.int64, below=32):
        return torch.randint(below, (length,), generator=self._values).to(dtype)

    def keep(self, result):
        self.results.setdefault(self._doing, []).append(result)

    def finish(self, dice, *waits):
        """Call each of ``waits``, now or some steps later."""
        self._unfinished += waits
        if dice.random() < 0.6:
            for wait in waits:
                self._unfinished.remove(wait)
                wait()

    def finish_all(self):
        while self._unfinished:
            self._unfinished.pop()()


def collective(me, dice, members, group):
    kind, dtype = dice.choice(COLLECTIVES), dice.choice(FLOATS + INTEGERS)
    length, root, size = dice.choice(LENGTHS), dice.choice(members), len(members)
    others = ["AVG"] if dtype in FLOATS else ["BAND", "BOR", "BXOR"]
    op_name = dice.choice(["SUM", "SUM", "PRODUCT", "MIN", "MAX", *others])
    style = dice.choice(["blocking", "work", "future"])
    me.say(kind, members, f"{length} of {dtype}, {op_name}, root {root}, {style}")

    def new(count=length):
        return me.sample(count, dtype, below=4 if op_name == "PRODUCT" else 32)

    op, is_root = getattr(ReduceOp, op_name), me.rank == root
    own, whole, blocks = new(), new(size * length), [new() for _ in members]
    match kind:
        case "barrier":
            arguments = []
        case "broadcast":
            arguments = [own, root]
        case "reduce":
            # Gloo leaves garbage on the ranks other than the root.
            arguments = [own if is_root else own.clone(), root, op]
        case "all_reduce":
            arguments = [own, op]
        case "gather" | "scatter":
            arguments = [own, blocks if is_root else None, root]
        case "all_gather":
            arguments = [blocks, own]
        case "all_gather_single":
            arguments = [whole, own]
        case "reduce_scatter":
            arguments = [own, blocks, op]
        case "reduce_scatter_single":
            arguments = [own, whole, op]
        case "all_to_all":
            arguments = [blocks, [new() for _ in members]]
        case "all_to_all_single":
            rows = {(a, b): dice.choice([0, 3, length]) for a in members for b in members}
            back, out = [rows[a, me.rank] for a in members], [rows[me.rank, b] for b in members]
            arguments = [whole := new(sum(back)), new(sum(out)), back, out]
    # The inputs are compared too, since a collective must leave them alone.
    me.keep([own, whole, blocks])
    work = getattr(dist, kind)(*arguments, group=group, async_op=style != "blocking")
    # Gloo's reduce_scatter has no future.
    if style == "future" and not kind.startswith("reduce_scatter"):
        me.finish(dice, work.get_future().wait)
    elif style != "blocking":
        me.finish(dice, work.wait)


def objects(me, dice, members, group):
    everyones = [None] * len(members)
    dist.all_gather_object(everyones, me.sample(me.rank * dice.choice([1, 900])).tolist(), group)
    me.keep(list(map(torch.tensor, everyones)))


def messages(me, dice, members, group):
    """Send with a few tags, and receive in another order. Within a tag, order must be kept."""
    count = dice.randint(1, 8) if len(members) > 1 else 0
    posts = [(*dice.sample(members, 2), dice.randrange(3)) for _ in range(count)]
    lengths = {post: dice.choice(LENGTHS) for post in posts}
    me.say("messages", members, "(from, to, tag):", posts, lengths)
    works = []
    for post in posts:
        if post[0] == me.rank:
            works.append(dist.isend(me.sample(lengths[post]), post[1], group, post[2]))
    for post in dice.sample(posts, count):
        if post[1] == me.rank:
            me.keep(into := me.sample(lengths[post]))
            works.append(dist.irecv(into, post[0], group, post[2]))
    me.finish(dice, *(work.wait for work in works))


def any_source(me, dice, members, group):
    # The tag is this step's alone, or a receive could take a later step's message.
    root, tag = dice.choice(members), dice.randrange(10, 1 << 30)
    # Gloo cannot take an empty message from any source.
    length = dice.choice(LENGTHS) or 1
    if me.rank != root:
        dist.send(me.sample(length), root, group, tag)
        return
    me.keep(by_source := {})
    for _ in members[1:]:
        source = dist.recv(into := me.sample(length), group=group, tag=tag)
        by_source[source] = into


def ring(me, dice, members, group):
    place, length = members.index(me.rank), dice.choice(LENGTHS)
    if len(members) > 1:
        me.keep(into := me.sample(length))
        batch = [
            dist.P2POp(dist.isend, me.sample(length), members[(place + 1) % len(members)], group),
            dist.P2POp(dist.irecv, into, members[place - 1], group),
        ]
        me.finish(dice, *(work.wait for work in dist.batch_isend_irecv(batch)))


def callbacks(me, dice, members, group):
    """Run chains of callbacks that each reduce, as PowerSGD does, at each rank's own pace.

    Gloo matches these by luck, or runs out of threads, so it is given one chain at a time.
    """
    length, futures = dice.choice([1, 5, 10_001]), []

    def then_reduce(own, delay):
        def callback(done):
            time.sleep(delay)
            total = own + done.value()[0]
            return dist.all_reduce(total, group=group, async_op=True).get_future().wait()

        return callback

    def delay():
        return 0.01 if dice.choice(members * 2 + [None] * 6) == me.rank else 0

    if me.is_reference:
        me.finish_all()
    for _ in range(dice.randint(1, 4)):
        future = dist.all_reduce(me.sample(length), group=group, async_op=True).get_future()
        # After a delay the future is done, so its callback is added late on this rank alone.
        time.sleep(delay())
        for _ in range(dice.randint(1, 3)):
            future = future.then(then_reduce(me.sample(length), delay()))
        futures.append(future)
        if me.is_reference:
            future.wait()
        if dice.random() < 0.3:
            dist.all_reduce(meanwhile := me.sample(length), group=group)
            me.keep(meanwhile)
    me.keep([future.wait()[0] for future in futures])


def be_late(me, dice, members, group):
    if me.rank == dice.choice(members):
        time.sleep(0.03)


def fork_a_worker(me, dice, members, group):
    """As a DataLoader does. The child's end must not disturb what its parent has under way."""
    if me.rank == dice.choice(members):
        worker = multiprocessing.get_context("fork").Process()
        worker.start()
        worker.join()
        me.keep(worker.exitcode)


def new_subgroup(me, dice, members, group):
    chosen = sorted(dice.sample(members, dice.randint(1, len(members))))
    me.groups.append((chosen, subgroup_of(me, chosen)))


def subgroup_of(me, members):
    group = dist.new_group(members, timeout=PATIENCE)
    if me.rank in members:
        # Gloo fails on a rank that is still connecting when another has already left.
        dist.barrier(group)
    return group


def drop_a_subgroup(me, dice, members, group):
    if len(me.groups) > 1:
        me.finish_all()
        chosen, dropped = me.groups.pop(dice.randrange(1, len(me.groups)))
        if me.rank in chosen:
            dist.destroy_process_group(dropped)


def catch_up(me, dice, members, group):
    me.finish_all()


def end_together(me, dice, members, group):
    dist.barrier()
    dist.destroy_process_group()


def leave_early(me, dice, members, group):
    """One rank says its last words and goes. The others come late, hear them, and then miss it."""
    leaver = dice.choice(members)
    others = [rank for rank in members if rank != leaver]
    survivors, hearer = subgroup_of(me, others), dice.choice(others)
    words = [(dice.random() < 0.5, dice.choice([1, 8, 8, 300])) for _ in range(dice.randint(1, 20))]
    destroys = dice.random() < 0.3
    me.say("leave_early", f"rank {leaver}, {destroys=}, to {hearer}; (to all, length):", words)
    dist.barrier()
    if me.rank != leaver:
        time.sleep(0.1)
    for to_all, length in words:
        me.keep(tensor := me.sample(length))
        if to_all:
            dist.broadcast(tensor, leaver)
        elif me.rank == leaver:
            dist.send(tensor, hearer)
        elif me.rank == hearer:
            dist.recv(tensor, leaver)
    if me.rank == leaver:
        if destroys:
            dist.destroy_process_group()
        return
    dist.all_reduce(total := me.sample(5), group=survivors)
    me.keep(total)
    try:
        dist.all_reduce(me.sample(5)) if dice.random() < 0.5 else dist.recv(me.sample(5), leaver)
    except RuntimeError as error:
        print(error, flush=True)
        # Gloo's error has only an address.
        me.keep(me.is_reference or bool(re.search(rf"\brank {leaver}\b", str(error))))


COLLECTIVES = [
    *("barrier", "broadcast", "reduce", "all_reduce", "gather", "scatter"),
    *("all_gather", "reduce_scatter", "all_to_all"),
    *("all_gather_single", "reduce_scatter_single", "all_to_all_single"),
]
#: How often each is drawn.
STEPS = {
    collective: 24,
    objects: 1,
    messages: 5,
    any_source: 2,
    ring: 2,
    callbacks: 2,
    be_late: 3,
    fork_a_worker: 1,
    new_subgroup: 3,
    drop_a_subgroup: 1,
    catch_up: 1,
}
ENDINGS = [leave_early, end_together, leave_early]
FOR_EVERYONE = {new_subgroup, drop_a_subgroup, catch_up, *ENDINGS}
