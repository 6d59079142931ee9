"""Screening people at a lane: grouping views by person, the log, batch and watch prediction, and the HTTP service."""
