"""The daemon's default settings. `weighbridge --help` imports this, so it imports nothing heavy."""

from weighbridge.server.estimator import limits

ADDRESS = "127.0.0.1:7420"
KEEP_RECORDS = 100_000
KEEP_MANIFESTS = 256
KEEP_RUNS = 100
KEEP_INCIDENTS = 10_000
TIMEOUT = 300.0
FORGET_AFTER = 600.0
DRAIN_TIMEOUT = 25.0
JUDGE_TIMEOUT = 600.0
JUDGE_MEMORY_GIB = 8.0
TRACE_WORKERS = limits.DEFAULT_WORKERS
TRACE_TIMEOUT = limits.DEFAULT_TRACE_SECONDS
TRACE_MEMORY_GIB = limits.DEFAULT_TRACE_MEMORY_BYTES / (1 << 30)
