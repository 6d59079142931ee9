"""Upgrades of earlier stored formats to the current ones. Each works on plain dicts and runs in memory at load."""
