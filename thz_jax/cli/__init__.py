"""Code shared by the commands: flags and process set-up."""
