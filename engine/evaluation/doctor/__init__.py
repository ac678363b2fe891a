"""Checking a model on this machine."""
