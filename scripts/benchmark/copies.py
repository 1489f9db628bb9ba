"""What it costs to make and to enter a private copy, beside `git worktree add` and `cp -a`."""

import itertools
import random
import shutil
import statistics
import subprocess
import time
from pathlib import Path

from guards import COMMIT
from world import shell

Command = list[str]

MAKE_BAR, ROOM_BAR, ENTER_BAR = 3, 0.1, 2


def project() -> Path:
    """5,000 source files that all differ, and 100,000 ignored ones."""
    root = Path.home() / "copied"
    words = random.Random(0)
    for top, shape in [("src", [10, 50, 10]), ("node_modules", [1000, 10, 10])]:
        for one, two, number in itertools.product(*map(range, shape)):
            folder = root / top / f"folder{one}" / f"folder{two}"
            folder.mkdir(parents=True, exist_ok=True)
            lines = (f"let v{words.getrandbits(16)} = f({n});\n" for n in range(100))
            (folder / f"file{number}.js").write_text("".join(lines))
    shell(
        f"""git init -qb main; echo node_modules >.gitignore; git add -A; {COMMIT} -m 1
        git gc -q; echo TOKEN=made-up >.env; sync; sleep 3""",
        root,
    )
    return root


def copies(box: Command) -> bool:
    """Returns whether the bars hold."""
    root, other = project(), Path.home() / "other"
    in_copy = [box[0], "--copy", *box[1:], "/bin/true"]

    def timed(command: Command) -> float:
        began = time.perf_counter()
        subprocess.run(command, cwd=root, check=True, capture_output=True)
        took = time.perf_counter() - began
        time.sleep(0.03)
        return took * 1000

    def kilobytes(folder: Path) -> int:
        return int(subprocess.check_output(["du", "-sk", folder]).split()[0])

    ways = {
        "worktree": ["git", "worktree", "add", "--detach", str(other)],
        "ralph-box": in_copy,
        "cp -a": ["cp", "-a", ".", str(other)],
    }
    times: dict[str, list[float]] = {name: [] for name in [*ways, "plain", "enter"]}
    for turn, (name, command) in itertools.product(range(7), ways.items()):
        if name != "cp -a" or turn == 6:
            subprocess.run(
                [box[0], "copy", "drop", "--force"],
                cwd=root,
                check=False,
                capture_output=True,
            )
            shutil.rmtree(other, ignore_errors=True)
            shell("git worktree prune; sync", root)
            times[name].append(timed(command))
    shutil.rmtree(other)
    timed(in_copy)
    shell("sync", root)
    room = kilobytes(Path.home() / ".local/state/ralph-box/copies") / kilobytes(
        root / "node_modules"
    )
    for _ in range(100):
        times["plain"].append(timed([*box, "/bin/true"]))
        times["enter"].append(timed(in_copy))

    median = {name: statistics.median(each) for name, each in times.items()}
    make, plain = (median[name] / median["worktree"] for name in ["ralph-box", "cp -a"])
    enter = median["enter"] / median["plain"]
    rows = [
        (
            f"making a copy (1 is {median['worktree']:.0f} ms): ralph-box {make:.2f}, cp -a {plain:.2f}",
            make <= MAKE_BAR,
        ),
        (f"its room (1 is the ignored files'): ralph-box {room:.3f}", room < ROOM_BAR),
        (
            f"entering it (1 is {median['plain']:.1f} ms): ralph-box {enter:.2f}",
            enter <= ENTER_BAR,
        ),
    ]
    for text, holds in rows:
        print(text + ("" if holds else "; BAR MISSED"), flush=True)
    return all(holds for _, holds in rows)
