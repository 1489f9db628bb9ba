"""What the benchmarks run in: projects, and a server in a second network namespace."""

import itertools
import math
import os
import subprocess
import sys
from pathlib import Path

HOST, OTHER_HOST = "bench.example.com", "other.example.com"
UNPACKED = "unpacked"


def shell(script: str, folder: Path) -> None:
    subprocess.run(["sh", "-ec", script], cwd=folder, check=True)


def project(name: str, shape: list[int]) -> Path:
    """A git project with a .env. `shape` is the entries of a folder at each level."""
    root = Path.home() / name
    if root.exists():
        return root
    for *folders, number in itertools.product(*map(range, shape)):
        folder = root.joinpath(*(f"folder{each}" for each in folders))
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"file{number}.c").write_text("int main(void) { return 0; }\n" * 20)
    shell(
        f"""git init -qb main; git add -A
        git -c gc.auto=0 -c user.name=Bench -c user.email=bench@example.com commit -qm first
        test $(git ls-files | wc -l) = {math.prod(shape)}
        echo TOKEN=made-up >.env; sync; sleep 3""",
        root,
    )
    return root


def real_project() -> Path:
    """A fresh git project from the one source archive among the packages."""
    shell(
        """rm -rf real; mkdir real; cd real
        tar -xzf ../../packages/*.tar.gz --strip-components 1 --no-same-owner
        git init -qb main; git add -A
        git -c user.name=Bench -c user.email=bench@example.com commit -qm first""",
        Path.home(),
    )
    return Path.home() / "real"


def archive() -> str:
    """A tar file in the current folder, which unpacks to 10,000 files in UNPACKED."""
    name = "files.tar"
    if not os.path.exists(name):
        for one, two, number in itertools.product(range(10), range(100), range(10)):
            folder = Path(UNPACKED, f"folder{one}", f"folder{two}")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"file{number}.c").write_text("int main(void) { return 0; }\n")
        shell(f"tar -cf {name} {UNPACKED}; rm -r {UNPACKED}", Path.cwd())
    return name


def start_server(scratch: Path) -> Path:
    """Returns its certificate authority. A proxy would refuse this machine's own address."""
    issue = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    shell(
        f"""exec 2>openssl.log
        {issue} -subj /CN=bench-ca -keyout ca.key -out ca.pem
        {issue} -subj /CN=bench -keyout host.key -out host.pem -CA ca.pem -CAkey ca.key \\
            -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:{HOST},DNS:{OTHER_HOST}
        printf '127.0.0.1 localhost\\n203.0.113.10 {HOST} {OTHER_HOST}\\n' >hosts
        mount --bind hosts /etc/hosts
        # This is the benchmark's own network namespace, which would run out of ports.
        echo 1 >/proc/sys/net/ipv4/tcp_tw_reuse""",
        scratch,
    )
    far_end = f"""ip link add far type veth peer name near netns {os.getpid()}
        ip address add 203.0.113.10/24 dev far; ip link set far up
        exec {sys.executable} {Path(__file__).resolve().with_name("server.py")}"""
    # It ends with the pid namespace.
    server = subprocess.Popen(
        ["unshare", "--net", "sh", "-ec", far_end], cwd=scratch, stdout=subprocess.PIPE
    )
    assert server.stdout and server.stdout.readline(), "the server did not start"
    shell(
        "ip address add 203.0.113.1/24 dev near; ip link set near up; ip link set lo up",
        scratch,
    )
    return scratch / "ca.pem"
