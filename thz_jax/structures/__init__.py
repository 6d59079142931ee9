"""The typed data structures and base classes that all layers share."""
