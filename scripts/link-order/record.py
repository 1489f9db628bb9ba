"""Prints a linker script that puts the functions that a launch runs side by side.

It runs a copy of the binary under ptrace, with a breakpoint at the start of each function.
"""

import ctypes
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

TRACEME, PEEKTEXT, POKETEXT, CONT, GETREGS, SETREGS, DETACH = 0, 1, 4, 7, 12, 13, 17
SETOPTIONS, TRACE_FORK_VFORK_CLONE_EXEC, EVENT_EXEC = 0x4200, 0x1E, 4
PR_CAP_AMBIENT, PR_CAP_AMBIENT_CLEAR_ALL = 47, 4
WAIT_ALL, INT3, REGISTERS, RIP = 0x40000000, 0xCC, 27, 16

PROJECT = """git init -q project; cd project; mkdir src; echo text >src/file; git add -A
git -c user.name=user -c user.email=user@example.com commit -qm first; echo TOKEN=made-up >.env; sleep 3"""
LAUNCH = ["--allow", "example.com", "--", "/bin/true"]
SCRIPT = """/* Written by scripts/link-order/update. The kernel maps a binary 64 KB at a time, so a box takes less memory
   if the functions of a launch lie side by side. A stale list costs only that. `_R` is the standard library. */
SECTIONS {{ .text.launch : {{
*(.text._R*)
{}
}} }} INSERT BEFORE .text;"""

libc = ctypes.CDLL(None)
libc.ptrace.argtypes = [ctypes.c_long] * 4
libc.ptrace.restype = ctypes.c_long


def functions(binary: str) -> dict[int, tuple[str, int]]:
    """Maps the address of each Rust function to its name, without the hash, and its offset in the file."""
    sections = subprocess.check_output(["objdump", "-h", binary], text=True)
    text = next(row.split() for row in sections.splitlines() if " .text " in row)
    shift = int(text[5], 16) - int(text[3], 16)
    symbols = subprocess.check_output(["nm", binary], text=True)
    found = re.findall(r"^(\w+) [tT] (_ZN\S+17h)[0-9a-f]{16}E", symbols, re.MULTILINE)
    return {int(at, 16): (name, int(at, 16) + shift) for at, name in found}


def breakpoints_hit(binary: Path, first_bytes: dict[int, int]) -> Iterator[int]:
    """Runs a launch, and yields the address of each breakpoint as a process reaches it."""
    launcher = os.fork()
    if launcher == 0:
        libc.prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_CLEAR_ALL, 0, 0, 0)
        libc.ptrace(TRACEME, 0, 0, 0)
        os.execv(binary, [str(binary), *LAUNCH])
    os.waitpid(launcher, 0)
    libc.ptrace(SETOPTIONS, launcher, 0, TRACE_FORK_VFORK_CLONE_EXEC)
    base = int(Path(f"/proc/{launcher}/maps").read_text().split("-")[0], 16)
    libc.ptrace(CONT, launcher, 0, 0)
    registers = (ctypes.c_long * REGISTERS)()
    while True:
        pid, status = os.waitpid(-1, WAIT_ALL)
        if not os.WIFSTOPPED(status):
            if pid != launcher:
                continue
            if status:
                raise ChildProcessError("the traced launch failed")
            return
        stop, event = os.WSTOPSIG(status), status >> 16
        if stop == signal.SIGTRAP and not event:
            libc.ptrace(GETREGS, pid, 0, ctypes.addressof(registers))
            address = registers[RIP] = registers[RIP] - 1
            word = libc.ptrace(PEEKTEXT, pid, address, 0) & ~0xFF
            if libc.ptrace(POKETEXT, pid, address, word | first_bytes[address - base]):
                raise PermissionError("can't remove a breakpoint")
            libc.ptrace(SETREGS, pid, 0, ctypes.addressof(registers))
            yield address - base
        passed_on = 0 if stop in (signal.SIGTRAP, signal.SIGSTOP) else stop
        libc.ptrace(DETACH if event == EVENT_EXEC else CONT, pid, 0, passed_on)


def main(binary: str) -> None:
    known, code = functions(binary), bytearray(Path(binary).read_bytes())
    first_bytes = {address: code[offset] for address, (_, offset) in known.items()}
    for _, offset in known.values():
        code[offset] = INT3
    traced = Path.home() / "ralph-box"
    traced.write_bytes(code)
    traced.chmod(0o755)
    subprocess.run(["sh", "-ec", PROJECT], cwd=Path.home(), check=True)
    os.chdir(Path.home() / "project")
    # A project's first launch does more than the usual one.
    subprocess.run([binary, *LAUNCH], check=True)
    names = {known[address][0] for address in breakpoints_hit(traced, first_bytes)}
    print(SCRIPT.format("\n".join(f"*(.text*.{name}*)" for name in sorted(names))))


if __name__ == "__main__":
    main(sys.argv[1])
