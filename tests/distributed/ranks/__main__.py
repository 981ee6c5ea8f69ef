"""Runs each `check_` function of the named modules, and writes down how it went."""

import datetime
import importlib
import json
import os
import sys
import traceback
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

from ranks import UNFINISHED, World

PATIENCE = datetime.timedelta(seconds=5)


def main(folder, device, backend, *modules):
    warnings.filterwarnings("error", "warploom: no symmetric memory")
    dist.init_process_group(backend, timeout=datetime.timedelta(seconds=60))
    world, outcomes = World(dist.get_rank(), dist.get_world_size(), device, dist.group.WORLD), {}

    store = world.group.get_group_store()

    def note(name, outcome):
        outcomes[name] = outcome
        Path(folder, f"{world.rank}.json").write_text(json.dumps(outcomes))

    for module in modules:
        for name, check in vars(importlib.import_module(f"ranks.{module}")).copy().items():
            if name.startswith("check_"):
                note(f"{module}.{name}", UNFINISHED)
                torch.manual_seed(0)
                try:
                    check(world)
                    note(f"{module}.{name}", "passed")
                except BaseException:  # pytest's failures are not Exceptions.
                    note(f"{module}.{name}", traceback.format_exc(-6))
                    # Go on only if all failed together: else the others are waiting for this one.
                    store.set(f"{name}/{world.rank}", "")
                    store.wait([f"{name}/{i}" for i in range(world.size)], PATIENCE)
    os._exit(0)  # The last check leaves no group to shut down.


main(*sys.argv[1:])
