"""One block of a launch: its partitions, which run one at a time in a seeded order, and its barriers."""

import random
import threading
from collections import Counter, deque

current = threading.local()  # its `partition`


class Deadlock(AssertionError):
    pass


class _Cancelled(Exception):
    pass


class Partition:
    """`clock` says, for each agent, up to which of its ticks this partition is ordered after it.

    A partition is three agents: its threads, whose work others can rely on only after `sync_warps`; its
    products; and its TMA additions.
    """

    def __init__(self, block, name, clock=()):
        self.block = block
        self.name = name
        self.clock = Counter(dict(clock))
        self.products = deque()
        self.additions = deque()
        self.stored = []  # the tiles that await a fence
        self.can_go_on = lambda: True
        self.turn = threading.Semaphore(0)

    def agent(self, kind):
        return f"the {kind} of {self.name}"

    def tick(self, kind):
        self.clock[self.agent(kind)] += 1
        return self.clock[self.agent(kind)]

    def pause(self, until=lambda: True):
        """Let any partition that can run do so."""
        self.can_go_on = until
        self.block.hand_over()
        self.turn.acquire()
        if self.block.error is not None:
            raise _Cancelled


class Block:
    def __init__(self, number, count):
        self.number = number
        self.count = count
        self.error = None
        self.barriers = []
        self._running = []
        self._random = random.Random(number)

    def hand_over(self):
        ready = [partition for partition in self._running if partition.can_go_on()]
        if self._running and not ready:
            self.error = self.error or Deadlock(f"{[partition.name for partition in self._running]} wait for ever")
        if self.error is not None:
            ready = self._running[:1]
        if ready:
            # Each block favours some partitions, so that those get as far ahead as the barriers allow.
            self._random.choices(ready, [partition.eagerness for partition in ready])[0].turn.release()

    def _serve(self, partition, function, arguments):
        current.partition = partition
        partition.turn.acquire()
        try:
            if self.error is None:
                function(*arguments)
                assert not partition.products and not partition.additions, f"{partition.name} leaves work in flight"
        except BaseException as error:
            self.error = self.error or error
        self._running.remove(partition)
        self.hand_over()

    def specialize(self, parts):
        threads = []
        for number, (function, arguments) in enumerate(parts):
            partition = Partition(self, f"partition {number} ({function.__name__})", current.partition.clock)
            partition.eagerness = self._random.choice([1, 100])
            self._running.append(partition)
            threads.append(threading.Thread(target=self._serve, args=(partition, function, arguments)))
            threads[-1].start()
        self.hand_over()
        for thread in threads:
            thread.join()
        if self.error is not None:
            raise self.error
        for barrier in self.barriers:
            barrier.check_at_end()


class Barrier:
    """A phase completes when all its arrivals and all the bytes that they announced are in."""

    def __init__(self, arrivals):
        self._arrivals = self._missing = arrivals
        self._bytes = 0
        self._loads = 0
        self._phases = 0
        self._gathered = Counter()
        self._completed = Counter()
        self._awaited_loads = 0
        self.name = f"TMA at barrier {len(current.partition.block.barriers)}"
        current.partition.block.barriers.append(self)

    def _complete_if_due(self):
        if self._missing == 0 and self._bytes == 0:
            self._missing = self._arrivals
            self._phases += 1
            self._completed = self._gathered.copy()

    def arrive(self, expected_bytes=0):
        assert self._missing > 0, "a barrier got more arrivals than it was made for"
        self._missing -= 1
        self._bytes += expected_bytes
        self._gathered |= current.partition.clock
        self._complete_if_due()

    def land(self, size):
        """A load's bytes arrive. The result is the tick at which it wrote."""
        self._loads += 1
        self._gathered[self.name] = self._loads
        self._bytes -= size
        self._complete_if_due()
        return self._loads

    def wait(self, parity):
        assert parity in (0, 1)
        current.partition.pause(lambda: self._phases % 2 != parity)
        current.partition.clock |= self._completed
        self._awaited_loads = max(self._awaited_loads, self._completed[self.name])

    def check_at_end(self):
        assert self._awaited_loads == self._loads, "the block ends with a load in flight"
