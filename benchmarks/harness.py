"""Timing, isolation and reporting for all the benchmarks."""

import json
import os
import platform
import resource
import subprocess
import sys
import time
from pathlib import Path

OUT = Path("out")


def seconds(job):
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def best_of(*jobs, rounds=3, least_seconds=2.0):
    """Each job's least time. They take turns, so that a busy spell hits them alike."""
    times = []
    while len(times) < rounds or sum(map(sum, times)) < least_seconds:
        times.append([seconds(job) for job in jobs])
    return [min(column) for column in zip(*times, strict=True)]


def awaited(function, *arguments, **options):
    """A job that waits for JAX's results."""
    import jax

    return lambda: jax.block_until_ready(function(*arguments, **options))


def peak_megabytes():
    """The most resident memory that this process has had."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1e6 if sys.platform == "darwin" else 1e3)


def scratch_megabytes(function, *arguments):
    """The working memory that the compiler plans for a function."""
    import jax

    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes / 1e6


def isolated(module, function, *arguments, timeout=None):
    """`benchmarks.<module>.<function>(*arguments)` in a process of its own, or why it failed."""
    call = f"import json, benchmarks.{module} as m; result = m.{function}(*{arguments!r})"
    call += "; print('=', json.dumps(result))"
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    environment["JAX_TRACEBACK_FILTERING"] = "off"  # The last line is then the error itself.
    try:
        done = subprocess.run(
            [sys.executable, "-c", call],
            capture_output=True,
            text=True,
            timeout=timeout,
            env=environment,
        )
    except subprocess.TimeoutExpired:
        return {"failure": f"past {timeout} s"}
    if done.returncode == 0:
        return json.loads(next(line for line in done.stdout.splitlines() if line[:2] == "= ")[2:])
    error = done.stderr.lower()
    if "modulenotfounderror" in error:
        return {"failure": "not installed"}
    if done.returncode == -9 or any(
        sign in error for sign in ("out of memory", "memoryerror", "t allocate")
    ):
        return {"failure": "out of memory"}
    return {"failure": (done.stderr.strip().splitlines() or [f"exit {done.returncode}"])[-1][:200]}


def describe_machine():
    import jax

    from gaussjax.core import machine

    device = jax.devices()[0]
    return {
        "device": f"{device.platform} ({device.device_kind})",
        "host": f"{machine.cores()} {platform.machine()} cores",
        "jax": jax.__version__,
    }


def report(name, rows, **facts):
    """Prints a Markdown table, and writes it to out/<name>.json."""
    columns = list(dict.fromkeys(column for row in rows for column in row))

    def cell(value):
        if isinstance(value, float):
            return f"{value:,.2f}" if abs(value) >= 1 else f"{value:.2g}"
        return str(value)

    print(f"\n{name}", *(f"{key}: {cell(value)}" for key, value in facts.items()), sep="; ")
    for line in [
        columns,
        ["---"] * len(columns),
        *([cell(r.get(c, "")) for c in columns] for r in rows),
    ]:
        print("|", " | ".join(line), "|", flush=True)
    OUT.mkdir(exist_ok=True)
    (OUT / f"{name}.json").write_text(json.dumps({**facts, "rows": rows}, indent=1))


def run_sections(module, sections, names):
    """Reports each named section, or all, each from a process of its own."""
    for name in names or sections:
        rows = isolated(module, name)
        if "failure" in rows:
            sys.exit(f"{name}: {rows['failure']}")
        report(name, rows)
