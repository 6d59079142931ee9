"""Devices and processes: compute precision, sharding, multi-process jobs and shutdown."""
