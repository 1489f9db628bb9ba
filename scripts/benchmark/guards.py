"""What guards cost in a project of many packages, and how long the host can see a box's change."""

import os
import select
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from world import shell

Command = list[str]

ROUNDS = 100
PACKAGES_BAR = 12
# In seconds: how long a change must be gone to count as gone, and when to give up on that.
QUIET, LIMIT = 0.05, 2
COMMIT = "git -c gc.auto=0 -c user.name=Bench -c user.email=bench@example.com commit -q"
# Only built-in commands, so that the box answers a save as fast as a shell can.
WAIT_FOR_LINE = """has() { while read -r line; do [ "$line" != "$2" ] || return 0; done <$1; return 1; }
wait_for() { until has "$@"; do :; done; }"""


def repository(name: str, files: list[str]) -> Path:
    """All of `files` are tracked, but for those named .env."""
    root = Path.home() / name
    for file in files:
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        (root / file).write_text("{}\n")
    shell(f"git init -qb main; echo .env >.gitignore; git add -A; {COMMIT} -m 1", root)
    return root


def packages(box: Command) -> bool:
    """Returns whether the bar holds."""
    names = ["package.json", ".env", ".vscode/settings.json"]
    medians = []
    for count in [500, 5000]:
        files = [f"packages/p{n}/{name}" for n in range(count) for name in names]
        root = repository(f"packages{count}", files)
        times = []
        for _ in range(6):
            began = time.perf_counter()
            subprocess.run([*box, "true"], cwd=root, check=True, capture_output=True)
            times.append(time.perf_counter() - began)
        # The first launch only warms up.
        medians.append(statistics.median(times[1:]) * 1000)
    few, many = medians
    holds = many / few <= PACKAGES_BAR
    verdict = "" if holds else "; BAR MISSED"
    basis = f"1 is {few:.1f} ms, with 500"
    print(f"5,000 packages ({basis}): ralph-box {many / few:.2f}{verdict}", flush=True)
    return holds


class Shell:
    """A shell in a box."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdin and process.stdout
        self.commands, self.answers = process.stdin.fileno(), process.stdout.fileno()

    def start(self, script: str) -> None:
        os.write(self.commands, f"{{ {script}\n}} >&2; echo\n".encode())

    def wait(self, seconds: float) -> bool:
        """Returns whether the script has ended."""
        if not select.select([self.answers], [], [], seconds)[0]:
            return False
        if not os.read(self.answers, 1):
            raise ChildProcessError("the box ended")
        return True

    def finish(self) -> None:
        if not self.wait(20):
            raise TimeoutError("the box's script did not end")

    def run(self, script: str) -> None:
        self.start(script)
        self.finish()


@contextmanager
def shell_in(box: Command, name: str, files: list[str]) -> Iterator[Shell]:
    os.chdir(repository(name, files))
    pipe, null = subprocess.PIPE, subprocess.DEVNULL
    with subprocess.Popen([*box, "sh"], stdin=pipe, stdout=pipe, stderr=null) as child:
        try:
            inside = Shell(child)
            inside.run(WAIT_FOR_LINE)
            yield inside
        finally:
            child.terminate()


def holds_text(path: str, text: str) -> bool:
    try:
        return text.encode() in Path(path).read_bytes()
    except OSError:
        return False


def visible_time(inside: Shell, *signs: tuple[str, str]) -> float:
    """In milliseconds: for how long each file held its text, once the box has started a script."""
    began = last_change = previous = time.perf_counter()
    total, has_ended = 0.0, False
    while not has_ended or previous - last_change < QUIET:
        is_visible = all(holds_text(*sign) for sign in signs)
        now = time.perf_counter()
        if is_visible:
            total += now - previous
        if is_visible or not has_ended:
            last_change = now
        has_ended, previous = has_ended or inside.wait(0), now
        if total > LIMIT:
            break
        if now - began > 20:
            raise TimeoutError("the box's script did not end")
    if not has_ended:
        inside.finish()
    return total * 1000


def new_path(inside: Shell, n: int) -> float:
    inside.start(f"echo boxed >p{n}/.exrc")
    return visible_time(inside, (f"p{n}/.exrc", "boxed"))


def after_unlink(inside: Shell, n: int) -> float:
    inside.start(f"rm p{n}/.envrc; echo boxed >p{n}/.envrc")
    return visible_time(inside, (f"p{n}/.envrc", "boxed"))


def after_git_config(inside: Shell, n: int) -> float:
    append = f"printf '[alias]\\nboxed{n}x = status\\n' >>.git/config"
    inside.start(f"wait_for .git/config 'name = n{n}'; {append}")
    # The launcher may hold the lock just then.
    save = f"for _ in 1 2 3 4 5; do git config user.name n{n} && break; done"
    with subprocess.Popen(["sh", "-c", save]):
        return visible_time(inside, (".git/config", f"boxed{n}x"))


def deep_repository(inside: Shell, n: int) -> float:
    deep = f"d{n}/b/c/one"
    inside.run(
        f"""git init -q {deep}; (cd {deep}; {COMMIT} --allow-empty -m 1
        git config core.fsmonitor /bin/false)"""
    )
    inside.start(f"git add d{n}")
    signs = [(".git/index", deep), (f"{deep}/.git/config", "fsmonitor")]
    return visible_time(inside, *signs)


def wins_race_with_save(inside: Shell, n: int) -> bool:
    inside.start(f"wait_for .envrc save{n}; echo boxed >>.envrc")
    time.sleep(QUIET)
    Path("saved").write_text(f"save{n}\n")
    Path("saved").replace(".envrc")
    inside.finish()
    time.sleep(QUIET)
    return holds_text(".envrc", "boxed")


def windows(box: Command) -> bool:
    """These have no bar. A time of 0 means that the host, which polls, never saw the change."""
    many = [f"p{n}/.envrc" for n in range(ROUNDS)]
    cases: list[tuple[str, Callable[[Shell, int], float], list[str]]] = [
        ("a new guarded path", new_path, [f"p{n}/file" for n in range(ROUNDS)]),
        ("a guarded file, unlinked and written", after_unlink, many),
        ("a key after the host's git config", after_git_config, ["file"]),
        ("a deep repository after git add", deep_repository, ["file"]),
    ]
    for name, measure, files in cases:
        times: list[float] = []
        with shell_in(box, measure.__name__, files) as inside:
            while len(times) < ROUNDS and max(times, default=0) <= LIMIT * 1000:
                times.append(measure(inside, len(times)))
        seen = f"seen in {sum(each > 0 for each in times)} of {len(times)}"
        figures = f"median {statistics.median(times):.2f}, worst {max(times):.2f}"
        stays = f"; one STAYED for over {LIMIT} s" * (max(times) > LIMIT * 1000)
        print(f"windows, {name} (ms): {figures}, {seen}{stays}", flush=True)
    with shell_in(box, "saves", [".envrc"]) as inside:
        wins = sum(wins_race_with_save(inside, n) for n in range(ROUNDS))
    print(f"windows, a write after the host's save: {wins} of {ROUNDS}", flush=True)
    return True
