"""The first five minutes on a GPU: check each kind of kernel, time the workloads beside torch, and write one file.

It runs from a checkout, with nothing installed but the packages that it names. Each job is a process of its own, since
a fault in a kernel ruins every later call of its process.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
PACKAGES = ("torch", "triton", "numpy", "ml_dtypes")
CHECKS_END, TIMING_ENDS = 130, 285  # seconds from the start
LONGEST_JOB = 80  # seconds, so that one that hangs leaves time for the others
TIMED = ("uniform", "one-hot", "small-batch", "multi-hot")


def run(name: str, program: str, *arguments: str, deadline: float) -> tuple[bool, str]:
    """Return whether a job passed, and its section of the results."""
    start, command = time.monotonic(), [sys.executable, "-u", str(HERE / program), *arguments]
    path = os.pathsep.join(filter(None, [str(HERE.parent / "src"), os.environ.get("PYTHONPATH")]))
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "env": os.environ | {"PYTHONPATH": path}}
    timeout = min(max(deadline - start, 0), LONGEST_JOB)
    try:
        result = subprocess.run(command, timeout=timeout, check=False, **streams)
        verdict, output = "FAILED" if result.returncode else "passed", result.stdout
    except subprocess.TimeoutExpired as error:
        verdict, output = "OUT OF TIME", error.stdout or b""
    title, text = f"{name}: {verdict} in {time.monotonic() - start:.0f} s", output.decode(errors="replace").strip()
    print(title, flush=True)
    return verdict == "passed", f"## {title}\n\n" + (f"```\n{text}\n```\n\n" if text else "")


def main() -> None:
    start, parser = time.monotonic(), argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-results.md"), help="the results file")
    parser.add_argument("--only", nargs="+", metavar="CHECK", help="run these checks alone, and time nothing")
    options = parser.parse_args()
    if missing := [name for name in PACKAGES if not importlib.util.find_spec(name)]:
        sys.exit(f"Install these packages first: {', '.join(missing)}")
    sys.path.insert(0, str(HERE.parent / "src"))
    from gpu_checks import CHECKS

    passed = []
    with options.out.open("w") as results, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:

        def note(outcome: tuple[bool, str]) -> None:
            passed.append(outcome[0])
            print(outcome[1], end="", file=results, flush=True)

        names = options.only or CHECKS
        for outcome in pool.map(lambda name: run(name, "gpu_checks.py", name, deadline=start + CHECKS_END), names):
            note(outcome)
        for name in () if options.only else TIMED:
            note(run(f"timing {name}", "gpu.py", "--brief", name, deadline=start + TIMING_ENDS))
    print(f"{sum(passed)} of {len(passed)} jobs passed. The results are in {options.out}.")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
