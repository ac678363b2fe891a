"""From users' text to token ids."""
