"""The check behind `scripts/check-device`."""
