"""The one decoder that runs every supported family, with its config and its weights."""
