"""The wide benchmark: real requests through every interface, beside the peers that users install."""
