"""The first process of a local machine: `keeper.py DELAY COMMAND...` waits, then runs the command.

It stays as long as the command does, because a program that sets its process title wipes the environment
in which its tags could be read. It runs as a script, and imports nothing of ours so as to start at once.
"""

import signal
import subprocess
import sys
import time


def main(delay_s: float, command: list[str]) -> int:
    time.sleep(delay_s)
    try:
        child = subprocess.Popen(command)
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    signal.signal(signal.SIGTERM, lambda *_: child.terminate())
    status = child.wait()
    print(f"the command ended with status {status}", file=sys.stderr)
    return 1 if status else 0


if __name__ == "__main__":
    sys.exit(main(float(sys.argv[1]), sys.argv[2:]))
