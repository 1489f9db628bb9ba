"""How much later a model's first byte arrives through the proxy, which intercepts it."""

import statistics
import subprocess

import world
from world import HOST

Command = list[str]

BAR_MS = 5
ROUNDS, REQUESTS = 7, 15


def first_byte(box: Command) -> bool:
    """Each request has a new connection. The first in a box also starts the proxy."""
    root = world.project("1x1", [1, 1])
    ask = f"curl -fso /dev/null -w '%{{time_starttransfer}} ' https://{HOST}/100"
    ask += ' -H "x-api-key: $BENCH_KEY"'
    script = ["sh", "-ec", f"for _ in $(seq {REQUESTS}); do {ask}; done"]
    intercepted = [*box[:-1], "--secret", f"BENCH_KEY={HOST}", "--"]
    direct: list[list[float]] = []
    boxed: list[list[float]] = []
    for _ in range(ROUNDS):
        for start, times in (([], direct), (intercepted, boxed)):
            printed = subprocess.check_output([*start, *script], cwd=root)
            times.append([float(word) * 1000 for word in printed.split()])
    base = statistics.median(time for each in direct for time in each)
    later = statistics.median(time for each in boxed for time in each[1:]) - base
    first = statistics.median(each[0] for each in boxed) - base
    print(
        f"first byte (direct is {base:.1f} ms): {later:+.1f} ms, and {first:+.1f} ms"
        f" for a box's first request{'' if later <= BAR_MS else '; BAR MISSED'}",
        flush=True,
    )
    return later <= BAR_MS
