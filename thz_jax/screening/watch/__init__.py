"""`predict --watch`: detects new, completely written files, logs their verdicts, and exports the log."""
