"""The System One HTTP API over an Engine."""
