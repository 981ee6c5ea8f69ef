"""The file that `--json` names."""

import json
import os
import sys
from pathlib import Path
from typing import Any

VERSION = 1


def check_destination(path: Path) -> None:
    """Refuses now what `save` would refuse only after the whole run."""
    folder = path.resolve().parent
    if not folder.is_dir() or (path.exists() and not path.is_file()):
        raise ValueError(f"--json needs a plain file in a folder that exists, not {path}")
    if not os.access(folder, os.W_OK):
        raise ValueError(f"--json needs a folder that can be written, not {folder}")


def save(path: Path, results: dict[str, Any], *, complete: bool) -> None:
    """An interrupted run goes beside earlier results, and leaves them alone."""
    path = path.resolve()  # Renaming onto a link would replace the link.
    if not complete and path.exists():
        path = path.with_suffix(f".incomplete{path.suffix}")
        print(f"warploom bench: what was measured is in {path}", file=sys.stderr)
    text = json.dumps({"version": VERSION, "complete": complete, **results}, indent=1)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_text(text + "\n")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
