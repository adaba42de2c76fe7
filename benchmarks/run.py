"""Run the benchmarks, each in its own process, and print Markdown tables: `python benchmarks/run.py [NAME ...]`."""

import subprocess
import sys
from pathlib import Path

here, failures = Path(__file__).parent, 0
for name in sys.argv[1:] or sorted(path.stem.removeprefix("bench_") for path in here.glob("bench_*.py")):
    print(f"\n## {name}", flush=True)
    failures += subprocess.run([sys.executable, here / f"bench_{name}.py"]).returncode != 0
sys.exit(failures)
