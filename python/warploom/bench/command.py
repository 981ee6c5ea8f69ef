"""Times a family of ops beside every peer that is installed, and prints ratios and their means."""

import argparse
import dataclasses
import fnmatch
import importlib
import platform
import sys
from pathlib import Path
from typing import Any

import torch

import warploom as wl
from warploom.bench import decoding, decoding_cases, fused, overheads, saved
from warploom.bench._progress import progress
from warploom.bench._results import comparison
from warploom.bench.compile_ahead import compile_ahead
from warploom.bench.contenders import Contender, find_peers, ours
from warploom.bench.measure import YARDSTICK, measure
from warploom.bench.report import Ratio, Report
from warploom.bench.timing import Method
from warploom.bench.workloads import PASS_COSTS, TABLES, Table

PEERS = ("cudnn", "fa2", "efficient", "flex", "flash_attn", "fa3", "pytorch")
UNITS = {"cuda": ("TFLOP/s", 1e12), "cpu": ("GFLOP/s", 1e9)}
SERVING = decoding_cases.TABLES
# Modules of this package whose `TABLES` holds `LayerTable`s.
SUITES = (
    "eight_bit",
    "products",
    "quantized",
    "rowwise",
    "sparse24",
)
FAMILIES = {name: importlib.import_module(f"warploom.bench.{name}").TABLES for name in SUITES}
OVERHEADS = {"host": ("cuda", "cpu"), "first-use": ("cuda",)}


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not at least 1")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add_list(name: str, what: str, **options: Any) -> None:
        choices = f" ({', '.join(options['choices'])})" if "choices" in options else ""
        parser.add_argument(
            name, nargs="+", metavar=name[2:-1].upper(), help=what + choices, **options
        )

    parser.add_argument("op", choices=["attention", *FAMILIES])
    parser.add_argument("--device", choices=UNITS, help="by default the tables', or else the best")
    tables = [name for op in ("attention", *FAMILIES) for name in _tables_of(op)]
    add_list("--tables", "by default all of the device's", choices=[*tables, *OVERHEADS])
    add_list("--cases", "names or patterns, such as 'dense-d128-*'")
    add_list("--peers", "by default all that are installed", choices=[*PEERS, *fused.PEERS])
    add_list("--backends", "ours to force, such as hopper mma mma:99", default=["warploom"])
    add_list("--passes", "by default forward and train", choices=PASS_COSTS)
    add_list("--threads", "counts of CPU threads; by default PyTorch's", type=_positive)
    parser.add_argument("--rounds", type=_positive, default=Method.rounds, help="turns for each")
    parser.add_argument(
        "--turn", type=_positive, default=20, metavar="MS", help="a turn's least length"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save the results")
    parser.add_argument("--compare", type=Path, metavar="FILE", help="with a run that was saved")


@dataclasses.dataclass
class Plan:
    """Checked arguments."""

    device: torch.device
    tables: dict[str, Table]
    serving: dict[str, decoding_cases.ServingTable]
    layers: dict[str, fused.LayerTable]
    overheads: list[str]
    peers: list[Contender]
    layer_peers: list[str]
    backends: list[str]
    method: Method


def _tables_of(op: str) -> dict[str, Any]:
    return {**TABLES, **SERVING} if op == "attention" else FAMILIES[op]


def _choose_device(arguments: argparse.Namespace) -> str:
    tables = _tables_of(arguments.op)
    implied = [tables[name].device for name in arguments.tables or [] if name in tables]
    device: str = arguments.device or [*implied, "cuda" if torch.cuda.is_available() else "cpu"][0]
    if device == "cuda" and not torch.cuda.is_available():
        raise ValueError("this needs a CUDA GPU, and PyTorch finds none")
    return device


def _choose_rows(names: list[str], arguments: argparse.Namespace) -> dict[str, Any]:
    tables = {name: table for name in names if (table := _tables_of(arguments.op).get(name))}
    workloads = {workload.name for table in tables.values() for workload in table.workloads}
    chosen = set() if arguments.cases else workloads
    for pattern in arguments.cases or []:
        if not (matches := fnmatch.filter(workloads, pattern)):
            raise ValueError(
                f"no case matches {pattern!r}; there are {', '.join(sorted(workloads))}"
            )
        chosen.update(matches)
    return {
        name: dataclasses.replace(table, workloads=rows)
        for name, table in tables.items()
        if (rows := [workload for workload in table.workloads if workload.name in chosen])
    }


def make_plan(arguments: argparse.Namespace) -> Plan:
    device = _choose_device(arguments)
    offered = [name for name, table in _tables_of(arguments.op).items() if table.device == device]
    peers: dict[str, Contender] = {}
    layer_peers, our_backends = list(fused.PEERS), ["warploom"]
    if arguments.op == "attention":
        offered += [name for name, devices in OVERHEADS.items() if device in devices]
        peers = {peer.name: peer for peer in find_peers(torch.device(device))}
        layer_peers, our_backends = [], ["warploom", *wl.backends(device)]
    backends = [name.partition(":")[0] for name in arguments.backends]
    for kind, asked, known in (
        ("table", arguments.tables or [], offered),
        ("peer", arguments.peers or [], [*peers, *layer_peers]),
        ("back end", backends, our_backends),
    ):
        if unknown := [name for name in asked if name not in known]:
            raise ValueError(
                f"there is no {kind} {unknown[0]} on {device}, only {', '.join(known)}"
            )
    for backend in arguments.backends:
        with ours(backend).setting():  # Checks the cap on shared memory.
            pass
    if arguments.json:
        saved.check_destination(arguments.json)

    names = arguments.tables or [n for n in offered if n not in OVERHEADS or not arguments.cases]
    chosen = {
        name: dataclasses.replace(table, passes=tuple(arguments.passes))
        if arguments.passes and name not in SERVING
        else table
        for name, table in _choose_rows(names, arguments).items()
    }
    return Plan(
        device=torch.device(device),
        tables={name: table for name, table in chosen.items() if name in TABLES},
        serving={name: table for name, table in chosen.items() if name in SERVING},
        layers=chosen if arguments.op in FAMILIES else {},
        overheads=[name for name in names if name in OVERHEADS],
        peers=[peers[name] for name in arguments.peers or peers if name in peers],
        layer_peers=[name for name in layer_peers if name in (arguments.peers or layer_peers)],
        backends=list(dict.fromkeys(arguments.backends)),
        method=Method(arguments.rounds, arguments.turn / 1000, 2.5 * arguments.turn / 1000),
    )


def _line_up(plan: Plan, table: Table) -> tuple[list[Contender], list[Ratio], list[Ratio]]:
    """The contenders, references first; the ratios with a column; and those with only a mean."""
    own = [ours(backend) for backend in plan.backends]
    if table.option:
        opted = [ours(backend, option=table.option) for backend in plan.backends]
        ratios = [Ratio(a.name, (b.name,)) for a, b in zip(opted, own, strict=True)]
        return own + opted, ratios, []
    peers = [peer for peer in plan.peers if any(map(peer.enters, table.workloads))]
    best = tuple(peer.name for peer in peers if peer.in_pytorch)
    ratios = [Ratio(name, best) for name in plan.backends if best]
    each = [Ratio(name, (peer.name,)) for name in plan.backends for peer in peers]
    return peers + own, ratios, [ratio for ratio in each if ratio not in ratios]


def _run_table(plan: Plan, title: str, table: Table, records: list[dict[str, Any]]) -> None:
    contenders, ratios, more_ratios = _line_up(plan, table)
    names = [contender.name for contender in contenders]
    report = Report(title, table.passes, names, ratios, more_ratios, UNITS[table.device])
    matmul = None
    if table.device == "cpu":
        matmul = overheads.best_matmul(table.workloads[0].dtype, plan.method)
        report.ceiling = 1  # Each row raises it.
    report.begin()
    for workload in progress(table.workloads, label=title):
        yardstick = matmul.call if matmul else None
        row = measure(
            workload, contenders, plan.device, table.passes, plan.method, yardstick=yardstick
        )
        rates = {p: matmul.flops / (row[p].pop(YARDSTICK).seconds or 1) for p in row if matmul}
        report.add(workload, row, rates)
        records += [
            {"table": title, "case": workload.name, "pass": pass_name, "contender": name}
            | {
                "flops": workload.flops(pass_name),
                "matmul_rate": rates.get(pass_name),
                **vars(cell),
            }
            for pass_name, cells in row.items()
            for name, cell in cells.items()
        ]
    report.end()


def _run_tables(plan: Plan, suffix: str, records: list[dict[str, Any]]) -> None:
    for name, table in plan.tables.items():
        _run_table(plan, name + suffix, table, records)
    runner = decoding.Runner(plan.device, plan.peers, plan.method, records.append)
    for backend in plan.backends:
        if plan.device.type == "cuda":
            decoding.compile_ahead(plan.serving.values(), backend)
        forced = "" if backend == "warploom" else f", on {backend}"
        for name, serving in plan.serving.items():
            runner.run(name + forced + suffix, serving, backend)
    for name, layers in plan.layers.items():
        fused.Runner(plan.device, plan.layer_peers, plan.method, records.append).run(
            name + suffix, layers
        )


def _run_plan(plan: Plan, threads: list[int], results: dict[str, Any]) -> None:
    if plan.device.type == "cuda":
        compile_ahead(plan.tables.values(), plan.backends)
        _run_tables(plan, "", results["cells"])
    else:
        for count in threads:
            torch.set_num_threads(count)
            _run_tables(plan, f", threads = {count}", results["cells"])
    if "host" in plan.overheads:
        results["host_seconds"] = overheads.host_time(plan.device, plan.backends)
    if "first-use" in plan.overheads:
        results["first_use_seconds"] = overheads.first_use(plan.device, plan.backends)


def _describe_host(device: torch.device) -> dict[str, str]:
    software = {"warploom": wl.__version__, "PyTorch": torch.__version__}
    if device.type == "cpu":
        return {"CPU": f"{platform.machine()} with {wl.backends('cpu')[0]}", **software}
    cudnn: Any = torch.backends.cudnn
    return {"GPU": torch.cuda.get_device_name(device), **software, "cuDNN": str(cudnn.version())}


def run(arguments: argparse.Namespace) -> int:
    """Returns 1 if one of our back ends failed or disagreed, and 2 for bad arguments."""
    try:
        plan = make_plan(arguments)
        earlier = saved.load_run(arguments.compare) if arguments.compare else None
    except (OSError, ValueError) as error:
        print(f"warploom bench: {error}", file=sys.stderr)
        return 2
    host = _describe_host(plan.device)
    print(", ".join(f"{name} {value}" for name, value in host.items()), flush=True)
    results: dict[str, Any] = {"host": host, "method": vars(plan.method), "cells": []}
    complete = False
    threads = torch.get_num_threads()
    try:
        _run_plan(plan, arguments.threads or [threads], results)
        complete = True
    finally:
        torch.set_num_threads(threads)
        if arguments.json and (complete or results["cells"]):
            saved.save(arguments.json, results, complete=complete)
    if earlier is not None:
        print(f"\n{comparison(saved.seconds_of(results['cells']), earlier, arguments.compare)}")
    peers = {*PEERS, *fused.PEERS}
    return int(any(cell["problem"] and cell["contender"] not in peers for cell in results["cells"]))
