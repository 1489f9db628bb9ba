"""The processes that run for a box."""

from pathlib import Path


def family(pid: int) -> list[int]:
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for each in lists for child in each.read_text().split()]
    return [pid, *(member for child in children for member in family(child))]


def serving(launcher: int, command: str) -> list[int]:
    """All that are alive, but the one named `command`."""
    states = {pid: Path(f"/proc/{pid}/stat").read_text() for pid in family(launcher)}
    return [
        pid
        for pid, state in states.items()
        if f"({command})" not in state and ") Z " not in state
    ]


def memory(pids: list[int]) -> float:
    """The proportional set size, in MiB."""
    totals = [Path(f"/proc/{pid}/smaps_rollup").read_text().split() for pid in pids]
    return sum(int(words[words.index("Pss:") + 1]) for words in totals) / 1024
