"""What `warploom bench` is made of, for tuning scripts. These names may change."""

from warploom.bench.contenders import Contender, find_peers, ours
from warploom.bench.measure import Cell, measure
from warploom.bench.timing import Method, time_calls
from warploom.bench.workloads import TABLES, WORKLOADS, Workload

__all__ = [
    "TABLES",
    "WORKLOADS",
    "Cell",
    "Contender",
    "Method",
    "Workload",
    "find_peers",
    "measure",
    "ours",
    "time_calls",
]
