"""What `eval` reports."""
