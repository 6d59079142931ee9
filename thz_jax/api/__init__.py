"""What users call from Python. The commands are thin callers of it."""
