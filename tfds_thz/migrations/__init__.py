"""Support for what earlier releases stored: prepared datasets, and the rules that their runs and models depend on.

The results of an earlier rule must never change. Upgrades are applied in memory, and no stored file is rewritten.
"""
