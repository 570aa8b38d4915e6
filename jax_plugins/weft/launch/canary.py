"""Says which signals reach a process that stands where the job's processes do. See `relay`.

    python canary.py SIGNALS [the job's program and arguments, unused]

Its stdin is a socket, on which it sends `ready`, then `NUMBER TIME` for each signal. It ends when
that closes. This file is run by path, and imports no weft.
"""

import os
import signal
import sys
import threading
import time


def end_with_launcher() -> None:
    try:
        os.read(0, 1)
    finally:
        os._exit(0)


def main() -> None:
    watched = [int(number) for number in sys.argv[1].split(",")]
    signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    threading.Thread(target=end_with_launcher, daemon=True).start()
    os.write(0, b"ready")
    while True:
        os.write(0, b"%d %f" % (signal.sigwait(watched), time.monotonic()))


if __name__ == "__main__":
    main()
