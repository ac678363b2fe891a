"""The log of decisions, and the labels that are attached to it."""
