"""Everything that can answer a request in place of a local engine."""
