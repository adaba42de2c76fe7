"""Time and peak memory of a call or a command, and the tables that show them. Memory is read as Linux reports it."""

import os
import subprocess
import sys
import time
from pathlib import Path

SHARED_MODELS = Path(__file__).parents[2] / "shared" / "models"
# A child inherits its parent's peak memory, so a small process starts it.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run([sys.executable, *sys.argv[1:]], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start, 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class Measurement(float):
    """Seconds, with the peak memory in bytes of the process that spent them."""

    def __new__(cls, seconds, peak):
        cost = super().__new__(cls, seconds)
        cost.peak = peak
        return cost

    def divide_by(self, count):
        return Measurement(self / count, self.peak)


def _measure_seconds(job):
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def _measure_peak_memory(measure):
    Path("/proc/self/clear_refs").write_text("5")  # forget the earlier peak
    seconds = measure()
    return Measurement(seconds, 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]))


def time_once(job):
    return _measure_peak_memory(lambda: _measure_seconds(job))


def time_best(job, budget=0.3):
    """The least time of a first call, which may compile, and of as many more as fit in the budget."""

    def measure():
        times = [_measure_seconds(job), _measure_seconds(job)]
        deadline = time.perf_counter() + budget - times[1]
        while time.perf_counter() < deadline:
            times.append(_measure_seconds(job))
        return min(times)

    return _measure_peak_memory(measure)


def time_process(*arguments, directory=None, **variables):
    """Of Python with these arguments, from its start to its end. The peak is that of its largest process."""
    words = [sys.executable, "-c", _LAUNCHER, *map(str, arguments)]
    done = subprocess.run(words, cwd=directory, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return Measurement(*map(float, done.stdout.split()))


def time_command(text, directory=None, **variables):
    return time_process("-m", "tiderl", *text.split(), directory=directory, **variables)


def format_seconds(seconds):
    units = ((1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns"))
    scale, unit = next((pair for pair in units if seconds >= 0.9995 * pair[0]), units[-1])
    return f"{seconds / scale:.3g} {unit}"


def format_ratio(ratio):
    return f"{float(f'{ratio:.3g}'):,g}×"


def format_memory(cost):
    return f"{cost.peak / 1e9:.2f} GB"


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(*headings):
    print()
    print_row(*headings)
    print("|" + "---|" * len(headings))


def format_target(target, met):
    return target if met else f"{target}, **missed**"


def print_comparison_header(subject):
    print_header(subject, "Ours", "Peer", "Ratio", "Target", "Peak")


def print_comparison(job, ours, peers, min_ratio):
    """A row beside the fastest of the peers, which come as a dict of times."""
    if not peers:
        return print_row(job, format_seconds(ours), "", "", "", format_memory(ours))
    name = min(peers, key=peers.get)
    ratio = peers[name] / ours
    target = format_target(format_ratio(min_ratio), ratio >= min_ratio) if min_ratio else ""
    return print_row(
        job,
        format_seconds(ours),
        f"{name} {format_seconds(peers[name])}",
        format_ratio(ratio),
        target,
        format_memory(ours),
    )


def print_time_header(subject):
    print_header(subject, "Time", "Target", "Peak")


def print_time(job, ours, max_seconds=None):
    print_row(
        job,
        format_seconds(ours),
        format_target(format_seconds(max_seconds), ours <= max_seconds) if max_seconds else "",
        format_memory(ours),
    )


def print_growth_header(subject):
    print_header(subject, "Time", "At ten times the size", "Growth", "Peak")


def print_growth(job, small, large):
    print_row(job, format_seconds(small), format_seconds(large), format_ratio(large / small), format_memory(large))
