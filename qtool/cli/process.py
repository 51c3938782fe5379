"""Making the process behave, whatever streams and signals it is given."""

import gc
import io
import os
import signal
import sys

INTERRUPTED = 130
PIPE_CLOSED = 141

# Importing torch and its compiler makes a million objects that stay. By default, Python looks through all of
# them for garbage again and again as they come. Young objects are still collected as often as ever.
_COLLECTIONS_PER_FULL_ONE = 200


def prepare() -> list[str]:
    """Set up the signals and the standard streams, and return the arguments."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # nohup has it ignored, and that must stay.
            signal.signal(number, signal.default_int_handler)
    gc.set_threshold(*gc.get_threshold()[:2], _COLLECTIONS_PER_FULL_ONE)
    # OpenMP's idle threads spin for milliseconds, which on shared cores makes all work many times slower.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "5000")
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        # A stream may be closed, as by >&-. The next file to be opened would then take its number.
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), mode))
            os.set_inheritable(getattr(sys, name).fileno(), True)
    if "--json" in sys.argv:  # No native library may print beside the JSON object.
        sys.stdout = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    return sys.argv[1:]


def finish() -> None:
    """Flush the streams. Python would retry a failed write as it exits, and then change the exit code."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
