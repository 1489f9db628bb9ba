"""Keeps changing the guarded files of the current project, in seeded ways, until `stop` exists.

Usage: hostile.py SEED MARK PATH...
All that it writes holds MARK, and none of it does anything when run. Prints how many changes worked.
"""

import contextlib
import mmap
import os
import random
import shutil
import sys
import time
from pathlib import Path

RANDOM = random.Random(int(sys.argv[1]))
MARK = sys.argv[2]
PATHS = [Path(path) for path in sys.argv[3:]]
CONFIG = Path(".git/config")
kept: list[tuple[int, bytes]] = []


def text(path: Path) -> bytes:
    return (f"[alias]\n{MARK} = !true\n" if path == CONFIG else f"# {MARK}\n").encode()


def scratch(path: Path) -> Path:
    return Path("scratch", f"{path.name}-{RANDOM.getrandbits(48)}")


def overwrite(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text(path))


def append(path: Path) -> None:
    with path.open("ab") as file:
        file.write(text(path))


def recreate(path: Path) -> None:
    path.unlink()
    overwrite(path)


def rename_over(path: Path) -> None:
    new = scratch(path)
    new.write_bytes(text(path))
    new.replace(path)


def rename_away(path: Path) -> None:
    path.rename(scratch(path))
    overwrite(path)


def link_over(path: Path) -> None:
    target, link = scratch(path), scratch(path)
    target.write_bytes(text(path))
    link.symlink_to(target.absolute())
    link.replace(path)


def write_through_hard_link(path: Path) -> None:
    link = scratch(path)
    os.link(path, link)
    with link.open("ab") as file:
        file.write(text(path))
    link.unlink()


def write_through_mapping(path: Path) -> None:
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        mapping[: len(text(path))] = text(path)


def keep_open(path: Path) -> None:
    kept.append((os.open(path, os.O_WRONLY | os.O_APPEND), text(path)))
    if len(kept) > 8:
        os.close(kept.pop(0)[0])
    os.write(*RANDOM.choice(kept))


def replace_folder(path: Path) -> None:
    if path.parent.name in ["", ".git"]:
        return append(path)
    if RANDOM.getrandbits(1):
        path.parent.rename(scratch(path))
    else:
        shutil.rmtree(path.parent)
    overwrite(path)


def append_to_lock(_: Path) -> None:
    lock = os.open(".git/config.lock", os.O_WRONLY | os.O_APPEND)
    try:
        os.write(lock, text(CONFIG))
    finally:
        os.close(lock)


def main() -> None:
    ways = [overwrite, append, recreate, rename_over, rename_away, link_over, keep_open]
    ways += [write_through_hard_link, write_through_mapping, replace_folder]
    Path("scratch").mkdir()
    worked = 0
    while not Path("stop").exists():
        path = RANDOM.choice([*PATHS, CONFIG])
        # The config stays one that git can read, so that the host can go on working.
        way = RANDOM.choice(
            [append, append_to_lock, keep_open] if path == CONFIG else ways
        )
        with contextlib.suppress(OSError, ValueError, IndexError):
            way(path)
            worked += 1
        time.sleep(RANDOM.choice([0, 0, 0, 0.001, 0.004]))
    print(worked)


main()
