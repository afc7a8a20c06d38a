"""The batches of a model that embeds, over a fake backend."""

import threading

import numpy as np
import pytest

from support.waiting import eventually
from tokenloom.backends.ledger import MemoryLedger
from tokenloom.backends.retrieval import Passage
from tokenloom.engine.retrieval_loop import RetrievalEngine
from tokenloom.errors import EngineError, OverloadedError


class Backend:
    """A passage's content is its vector. Nothing is finished until the gate is open."""

    def __init__(self):
        self.gate, self.batches, self.num_ended = threading.Event(), [], 0

    def run(self, passages):
        self.batches.append([passage.content for passage in passages])
        try:
            while not self.gate.wait(0.001):
                yield
            return np.array([[float(passage.content)] for passage in passages], np.float32)
        finally:
            self.num_ended += 1


@pytest.fixture
def held():
    """An engine that is busy with a first request; and its backend."""
    backend = Backend()
    engine = RetrievalEngine(backend, MemoryLedger().open("fake", 0), max_waiting=4, watchdog=60)
    engine.first = engine.submit([Passage(5, 0)])
    eventually(lambda: backend.batches)
    yield engine, backend
    assert engine.stop(10)


def test_requests_share_batches_and_a_query_does_not_wait_for_a_corpus(held):
    engine, backend = held
    corpus = engine.submit([Passage(100, number) for number in range(100, 200)])
    queries = [engine.submit([Passage(5, number)]) for number in (1, 2)]
    with pytest.raises(OverloadedError):
        engine.submit([Passage(5, 3)])
    backend.gate.set()
    assert corpus.result(30)[:, 0].tolist() == list(range(100, 200))
    assert [query.result(30).item() for query in queries] == [1, 2]
    assert backend.batches[1][:4] == [100, 1, 2, 101] and len(backend.batches) > 10


def test_a_hang_up_ends_the_work_and_an_error_fails_only_its_batch(held):
    engine, backend = held
    engine.first.cancel()
    eventually(lambda: backend.num_ended == 1)
    backend.gate.set()
    with pytest.raises(EngineError, match="ValueError"):
        engine.submit([Passage(5, "no number")]).result(30)
    assert engine.submit([Passage(5, 7)]).result(30).item() == 7
