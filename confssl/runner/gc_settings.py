"""Importing this configures the garbage collector of the whole process: the command's, or the fork server's.

The libraries create about a million objects that are never garbage. Traversing them costs a second per process.
"""

import atexit
import gc

gc.set_threshold(200_000, 50, 100)
atexit.register(gc.freeze)
