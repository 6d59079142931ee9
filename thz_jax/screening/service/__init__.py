"""The HTTP screening service and the operator's screen. All modules but `settings` require the `serve` extra."""
