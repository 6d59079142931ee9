"""Implementations that are optimized for XLA's CPU backend. Only `ops/conv.py` dispatches to them."""
