"""Putting a model on its device, with the fastest path that passes its checks there."""
