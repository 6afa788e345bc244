"""Libraries that Apache TVM compiled: Relax executables, and the older graph-executor folders."""
