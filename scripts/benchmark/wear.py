"""What a box's processes hold before and after 100,000 connections, half of which are abandoned."""

import os
import subprocess
import time
from pathlib import Path

import processes
import world
from world import HOST, OTHER_HOST

Command = list[str]

WARM_UP, CONNECTIONS = 5_000, 100_000
MEMORY_BAR = 1.1
# The proxy looks for connections whose client is gone every few seconds.
SETTLING_SECONDS = 20


def holdings(launcher: int) -> tuple[int, float]:
    time.sleep(SETTLING_SECONDS)
    pids = processes.serving(launcher, "python3")
    descriptors = sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in pids)
    return descriptors, processes.memory(pids)


def wear(box: Command) -> bool:
    """One of the two hosts is intercepted."""
    client = Path(__file__).with_name("wear_client.py").read_text()
    flags = ["--allow", OTHER_HOST, "--secret", f"BENCH_KEY={HOST}", "--"]
    command = [*box[:-1], *flags, "python3", "-c", client, HOST, OTHER_HOST]
    folder, pipe, seen = world.project("1x1", [1, 1]), subprocess.PIPE, []
    with subprocess.Popen(
        command, cwd=folder, stdin=pipe, stdout=pipe, text=True
    ) as run:
        assert run.stdin and run.stdout
        for count in (WARM_UP, CONNECTIONS):
            print(count, file=run.stdin, flush=True)
            assert run.stdout.readline(), "the client failed"
            seen.append(holdings(run.pid))
    (descriptors, memory), (descriptors_after, memory_after) = seen
    holds = descriptors_after == descriptors and memory_after <= MEMORY_BAR * memory
    print(
        f"{CONNECTIONS:,} connections: {descriptors} descriptors and {memory:.1f} MiB before,"
        f" {descriptors_after} and {memory_after:.1f} MiB after{'' if holds else '; BAR MISSED'}",
        flush=True,
    )
    return holds
