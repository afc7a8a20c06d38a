"""The part of an embedding model or a reranker that its architecture decides."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenloom.models.graph import Graph
from tokenloom.models.retrieval.pipeline import Dense

# From one input's tokens and their types, to the rows that are added to their embeddings.
LearnedPositions = Callable[[NDArray[np.int32], NDArray[np.int32]], NDArray[np.float32]]


class Body(NamedTuple):
    """Its graph gives a row of `width` for each token."""

    graph: Graph
    width: int
    positions: LearnedPositions | None = None  # they are the graph's given rows
    classifier: Sequence[Dense] = ()  # a reranker's layers, from its first row to a score
    num_types: int = 0  # of tokens, if it tells the two texts of a pair apart by them
