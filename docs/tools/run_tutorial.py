"""Follows the tutorial in a folder, with the Embedrock of this interpreter: `python run_tutorial.py FOLDER`.

The `sh` blocks run in one shell, and each `python` block as a script between them. It needs bash and curl.
"""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

PAGE = Path(__file__).parents[1] / "tutorial.md"
PORT = "8501"


def script() -> str:
    blocks = re.findall(r"^```(sh|python)\n(.*?)^```", PAGE.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    return "".join(code if language == "sh" else f"python - <<'END'\n{code}END\n" for language, code in blocks)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "no_proxy": "127.0.0.1"}
    command = ["bash", "-euo", "pipefail", "-c", script().replace(PORT, str(free_port()))]
    shell = subprocess.Popen(command, cwd=folder, env=environment, process_group=0)
    try:
        if shell.wait():
            sys.exit(f"The tutorial stopped with status {shell.returncode}.")
    finally:
        with contextlib.suppress(ProcessLookupError):  # after a failure, its server is still running
            os.killpg(shell.pid, signal.SIGTERM)


if __name__ == "__main__":
    run(Path(sys.argv[1]))
