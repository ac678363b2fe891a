"""The files that users give to commands, and those that commands write."""
