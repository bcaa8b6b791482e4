"""What every benchmark shares: a clock, the machine's description, and where the figures are kept."""

import json
import platform
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from rich.console import Console
from rich.table import Table

RESULTS = Path(__file__).parent / "results"


def timed[T](job: Callable[[], T]) -> tuple[T, float]:
    """The job's result and its wall-clock seconds, queued GPU work included."""
    synchronize = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    synchronize()
    start = time.perf_counter()
    result = job()
    synchronize()
    return result, time.perf_counter() - start


def machine() -> dict[str, Any]:
    return {
        "processor": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
    }


def kept_rows(name: str, keys: Iterable[str], measure: Callable[[str], dict[str, Any]]) -> list[dict[str, Any]]:
    """A row for each key. Finished rows stay in `runs/NAME`, so a long benchmark resumes, and two may share it."""
    folder, keys = Path("runs", name), list(keys)
    folder.mkdir(parents=True, exist_ok=True)
    for wait in (0, -1):  # first the rows that no other process has begun
        for key in keys:
            with suppress(Timeout), FileLock(folder / f"{key}.lock", timeout=wait):
                if not (folder / f"{key}.json").exists():
                    print(row := measure(key), flush=True)
                    (folder / f"{key}.json").write_text(json.dumps(row))
    return [json.loads((folder / f"{key}.json").read_text()) for key in keys]


def publish(name: str, rows: list[dict[str, Any]], folder: Path = RESULTS) -> None:
    """Print the rows as a table, and keep them in `folder/name.json` with the machine that measured them."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    table = Table(*columns, title=name, box=None)
    for row in rows:
        table.add_row(*(f"{v:.4g}" if isinstance(v := row.get(key, ""), float) else str(v) for key in columns))
    Console(width=200).print(table)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.json").write_text(json.dumps({"machine": machine(), "rows": rows}, indent=1) + "\n")
