"""A loop's own cost: how well its workers scale, its time for an iteration, and its memory."""

import statistics
import subprocess
import time
from pathlib import Path

import world
from world import shell

Command = list[str]

SPEED_UP_BAR, ITERATION_BAR, GROWTH_BAR = 6, 4, 1.1
TASKS, TASK_SECONDS, ITERATIONS = 16, 10, 40


def timed(command: Command, root: Path, status: int = 0) -> float:
    """In seconds."""
    began = time.perf_counter()
    ended = subprocess.run(command, cwd=root, check=False, capture_output=True)
    assert ended.returncode == status, ended.stderr
    return time.perf_counter() - began


def loop(box: Command, flags: str, script: str) -> Command:
    return [box[0], "loop", "-q", *flags.split(), *box[1:], "sh", "-c", script]


def project(name: str, shape: list[int]) -> Path:
    root = world.project(name, shape)
    shell(f"echo Work. >PROMPT.md; seq {TASKS} | sed 's/^/- [ ] /' >PLAN.md", root)
    return root


def report(text: str, holds: bool) -> bool:
    print(text + ("" if holds else "; BAR MISSED"), flush=True)
    return holds


def workers(box: Command) -> bool:
    root = project("workers", [10, 10])
    script = f"sleep {TASK_SECONDS}; : >$RALPH_BOX_TASK_ID; echo done"
    one, eight = (
        timed(loop(box, f"--plan PLAN.md --until done --jobs {jobs}", script), root)
        for jobs in [1, 8]
    )
    return report(
        f"8 workers (one takes {one:.0f} s): {one / eight:.2f} times as fast",
        one / eight >= SPEED_UP_BAR,
    )


def iteration(box: Command) -> bool:
    """The difference between a long loop and a short one leaves out the start and the end."""
    root = project("iterations", [10, 50, 10])

    def lasting(count: int) -> float:
        command = loop(box, f"--max-iterations {count}", "date +%N >changed")
        return timed(command, root, status=2)

    lasting(1)
    costs, baselines = [], []
    for _ in range(7):
        costs.append((lasting(1 + ITERATIONS) - lasting(1)) / ITERATIONS)
        for _ in range(10):
            launch = timed([*box, "/bin/true"], root)
            baselines.append(launch + timed(["git", "status"], root))
    baseline = statistics.median(baselines)
    ratio = statistics.median(costs) / baseline
    return report(
        f"an iteration (1 is {baseline * 1000:.1f} ms): ralph-box {ratio:.2f}",
        ratio < ITERATION_BAR,
    )


def soak(box: Command) -> bool:
    """Each iteration prints 1 MB. The last one waits, so that the loop can be looked at."""
    root = project("soak", [1, 1])

    def peak(count: int) -> int:
        """In kB, of the loop's process and its worker."""
        shell("rm -f turns waiting", root)
        script = f"""echo >>turns; seq 200000 | head -c 1000000
            [ $(wc -l <turns) -le {count} ] || {{ : >waiting; sleep 60; }}"""
        command = loop(box, f"--max-iterations {count + 1}", script)
        quiet = subprocess.DEVNULL
        running = subprocess.Popen(command, cwd=root, stdout=quiet, stderr=quiet)
        while not (root / "waiting").exists():
            assert running.poll() is None, "the loop has ended early"
            time.sleep(0.2)
        children = Path(f"/proc/{running.pid}/task/{running.pid}/children")
        pids = [running.pid, *map(int, children.read_text().split())]
        statuses = [Path(f"/proc/{pid}/status").read_text().split() for pid in pids]
        running.terminate()
        running.wait()
        return sum(int(words[words.index("VmHWM:") + 1]) for words in statuses)

    few, many = peak(10), peak(1000)
    return report(
        f"memory after 1,000 iterations (1 is {few} kB, after 10): {many / few:.2f}",
        many / few <= GROWTH_BAR,
    )
