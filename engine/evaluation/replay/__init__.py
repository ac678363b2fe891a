"""Comparing deciders on logged decisions."""
