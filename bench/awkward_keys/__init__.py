"""A suite with the messages that it asks about."""
