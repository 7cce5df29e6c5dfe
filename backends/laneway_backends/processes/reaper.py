"""Runs a command, and ends its whole process group when standard input closes.

The gateway holds the other end of that pipe, so even after `kill -9` no orphan keeps a GPU.
Usage: python reaper.py GRACE_SECONDS COMMAND...
"""

import os
import signal
import subprocess
import sys
import threading


def main(grace_s: float, command: list[str]) -> int:
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0)

    def signal_group(number: int) -> None:
        try:
            os.killpg(child.pid, number)
        except ProcessLookupError:
            return

    def stop_when_released() -> None:
        os.read(0, 1)
        signal_group(signal.SIGTERM)
        threading.Event().wait(grace_s)
        signal_group(signal.SIGKILL)

    # This process must outlast the command, to end what the command leaves behind.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=stop_when_released, daemon=True).start()
    status = child.wait()
    signal_group(signal.SIGKILL)  # Workers that their parent left behind.
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(float(sys.argv[1]), sys.argv[2:]))
