"""`make bench`. See docs/benchmarks.md."""

import time

STARTED = time.monotonic()  # deadlines count from here, since importing torch can be slow
