"""Times ralph-box, and the peers that are installed, against a baseline, turn by turn."""

import json
import math
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import copies
import first_byte
import guards
import loops
import processes
import wear
import world
from world import HOST

Command = list[str]
Measure = Callable[[Command], float]

SMALL, DEEP, WIDE = [1, 1], [10] * 5, [100, 10, 100]
# A small project for the rows that leave files in theirs.
SCRATCH = [1, 2]
OURS = ["ralph-box", "landlock", "intercepted"]
QUIET = [(os.POSIX_SPAWN_OPEN, fd, "/dev/null", os.O_RDWR, 0) for fd in (0, 1, 2)]


class Row(NamedTuple):
    name: str
    shape: list[int]
    baseline: Command | None
    measure: Measure
    rounds: int
    bars: dict[str, float]
    has_peers: bool = True


def start(command: Command) -> int:
    return os.posix_spawnp(command[0], command, os.environ, file_actions=QUIET)


def timed(command: Command, copies: int = 1) -> Measure:
    """In milliseconds."""

    def measure(box: Command) -> float:
        began = time.perf_counter()
        statuses = [
            os.waitpid(pid, 0)[1]
            for pid in [start(box + command) for _ in range(copies)]
        ]
        took = time.perf_counter() - began
        if any(statuses):
            raise ChildProcessError(" ".join(box + command))
        # Or one tool's tear-down would be timed as the next one's start.
        time.sleep(0.03)
        return took * 1000

    return measure


def fetched(path: str) -> Measure:
    """The time that one curl reports for its transfers, so that the launch does not count."""

    def measure(box: Command) -> float:
        curl = ["curl", "-fso", "/dev/null", "-w", "took=%{time_total} "]
        command = [*box, *curl, f"https://{HOST}/{path}"]
        run = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=False,
        )
        times = re.findall(r"took=([\d.]+)", run.stdout)
        if run.returncode or not times:
            raise ChildProcessError(" ".join(command))
        time.sleep(0.03)
        return sum(map(float, times)) * 1000

    return measure


def real_project(box: Command) -> float:
    """Installs, compiles and tests the Python project whose source scripts/bench has fetched."""
    here = Path.cwd()
    os.chdir(world.real_project())
    install = f"pip install --no-cache-dir --no-index --find-links https://{HOST}/packages/ --editable . pytest"
    script = f"python3 -m venv .venv; .venv/bin/{install}; find . -name '_speedups*.so' | grep .; .venv/bin/pytest"
    try:
        return timed(["sh", "-ec", script])(box)
    finally:
        os.chdir(here)


def checkpoint(box: Command) -> float:
    """That of an unchanged project, with `git status` as the baseline."""
    if not box:
        return timed(["git", "status"])([])
    return timed(["/bin/true"])([box[0], "--checkpoint", *box[1:]])


def unpack(box: Command) -> float:
    took = timed(["tar", "-xf", world.archive()])(box)
    shutil.rmtree(world.UNPACKED)
    return took


def remove(box: Command) -> float:
    subprocess.run(["tar", "-xf", world.archive()], check=True)
    return timed(["rm", "-rf", world.UNPACKED])(box)


def idle_memory(box: Command) -> float:
    """In MiB: the proportional set size of all that runs for a box, but its command."""
    launcher = start([*box, "sleep", "3"])
    time.sleep(2)
    memory = processes.memory(processes.serving(launcher, "sleep"))
    if os.waitpid(launcher, 0)[1]:
        raise ChildProcessError(" ".join(box))
    return memory


def bubblewrap() -> Command:
    command = [
        "bwrap",
        "--unshare-all",
        "--ro-bind",
        "/usr",
        "/usr",
        "--proc",
        "/proc",
        "--dev",
        "/dev",
    ]
    for folder in ["/bin", "/sbin", "/lib", "/lib64"]:
        if os.path.islink(folder):
            command += ["--symlink", os.readlink(folder), folder]
        elif os.path.isdir(folder):
            command += ["--ro-bind", folder, folder]
    return command


def rows() -> list[Row]:
    true, bare = ["/bin/true"], bubblewrap()
    full, landlock, intercepted = OURS
    grep = ["grep", "-rc", "--exclude-dir=.git", "--exclude=.env", "main", "."]
    return [
        Row("launch", SMALL, bare, timed(true), 300, {full: 1.25, intercepted: 1.4}),
        Row(
            "launch, 100,000 files",
            DEEP,
            bare,
            timed(true),
            100,
            {full: 2, landlock: 3},
        ),
        Row(
            "launch, 100,000 files in 3 levels", WIDE, bare, timed(true), 50, {full: 3}
        ),
        Row("100 boxes at once", SMALL, bare, timed(true, 100), 5, {}),
        Row(
            "400 MB download",
            SMALL,
            [],
            fetched("400000000"),
            21,
            {full: 1.15, intercepted: 1.4},
        ),
        Row("100 new connections", SMALL, [], fetched("100?[1-100]"), 21, {full: 1.1}),
        Row("a real project", SMALL, [], real_project, 9, {full: 1.05}),
        Row("grep -r", DEEP, [], timed(grep), 21, {full: 1.3}),
        Row("unpacking 10,000 files", SCRATCH, [], unpack, 11, {}),
        Row("rm -rf of 10,000 files", SCRATCH, [], remove, 11, {}),
        Row(
            "checkpoint, 100,000 files",
            DEEP,
            [],
            checkpoint,
            9,
            {full: 3},
            has_peers=False,
        ),
        Row("idle memory", SMALL, None, idle_memory, 3, {full: 8}),
    ]


def boxes(authority: Path, installed: str) -> dict[str, Command]:
    """Each with one allowed host, and the project writable."""
    ours = [os.environ["RALPH_BOX_BIN"], "--allow", HOST]
    settings = authority.with_name("srt.json")
    files = {"denyRead": [".env"], "allowWrite": ["."], "denyWrite": []}
    network = {"allowedDomains": [HOST], "deniedDomains": []}
    settings.write_text(json.dumps({"filesystem": files, "network": network}))
    peers = {
        "srt": ["--settings", str(settings), "--"],
        "nono": f"run -s --allow-cwd --allow . --read-file {authority} --allow-domain {HOST} --".split(),
        "ai-jail": f"--exec --no-save-config --map {authority} --env CURL_CA_BUNDLE --allow-host {HOST} --".split(),
    }
    found = {name: shutil.which(name, path=installed) for name in peers}
    return {
        "ralph-box": [*ours, "--isolation", "full", "--"],
        "landlock": [*ours, "--isolation", "landlock", "--"],
        "intercepted": [*ours, "--secret", f"BENCH_KEY={HOST}", "--"],
        **{name: [path, *peers[name]] for name, path in found.items() if path},
    }


def run(row: Row, tools: dict[str, Command]) -> bool:
    """Returns whether the bars hold."""
    os.chdir(world.project("x".join(map(str, row.shape)), row.shape))
    tools = {name: box for name, box in tools.items() if row.has_peers or name in OURS}
    tools = tools if row.baseline is None else {"baseline": row.baseline, **tools}
    results: dict[str, list[float]] = {name: [] for name in tools}
    for turn in range(1 + row.rounds):
        # What one tool leaves in the caches would otherwise always meet the same other.
        for name in random.Random(turn).sample(list(results), len(results)):
            # The first turn only warms up. A peer that is slow needs few of the rest.
            if (
                turn > 3
                and name not in ["baseline", "ralph-box", *row.bars]
                and sum(results[name]) > 10_000
            ):
                continue
            try:
                results[name] += [row.measure(tools[name])][:turn]
            except ChildProcessError as command:
                print(f"failed: {command}", file=sys.stderr)
                del results[name]
    medians = {name: statistics.median(each) for name, each in results.items()}
    unit = 1 if row.baseline is None else medians.pop("baseline")
    ratios = {name: median / unit for name, median in medians.items()}
    cells = ", ".join(f"{name} {ratio:.2f}" for name, ratio in ratios.items())
    bars = {"ralph-box": math.inf, **row.bars}
    missed = [
        name for name, bar in bars.items() if name not in ratios or ratios[name] > bar
    ]
    basis = "MiB" if row.baseline is None else f"1 is {unit:.1f} ms"
    ending = "".join(f"; BAR MISSED by {name}" for name in missed)
    print(f"{row.name} ({basis}): {cells}{ending}", flush=True)
    return not missed


def main() -> None:
    scratch, words, installed = Path(sys.argv[1]), sys.argv[2:], os.environ["PATH"]
    os.environ["PATH"] = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"
    os.environ["HOME"] = str(scratch / "home")
    authority = scratch / "ca.pem"
    chosen = [row for row in rows() if any(word in row.name for word in words or [""])]
    # bubblewrap refuses an ordinary user who has capabilities, and reading the memory of
    # a box's init takes them. So the timed rows run in a child that has none.
    drop = ["setpriv", "--inh-caps=-all", "--ambient-caps=-all"]
    is_outer, status = not authority.exists(), 0
    if is_outer:
        world.start_server(scratch)
        again = [*drop, sys.executable, "-B", *sys.argv]
        status = subprocess.call(again, env={**os.environ, "PATH": installed})
    os.environ.update(CURL_CA_BUNDLE=str(authority), BENCH_KEY="made-up-key-0123456789")
    os.environ["NONO_NO_UPDATE_CHECK"] = "1"
    tools = boxes(authority, installed)
    tools = {name: drop * is_outer + box for name, box in tools.items()}
    results = [run(row, tools) for row in chosen if (row.baseline is None) == is_outer]
    others = [guards.packages, guards.windows, copies.copies]
    others += [first_byte.first_byte, loops.workers, loops.iteration, loops.soak]
    for benchmark in [wear.wear] if is_outer else others:
        if any(word in benchmark.__name__ for word in words or [""]):
            results.append(benchmark(tools["ralph-box"]))
    sys.exit(status if all(results) else 1)


main()
