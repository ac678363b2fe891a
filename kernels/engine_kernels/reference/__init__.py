"""Each operator in plain torch. These run on any device, and the fast versions are tested against them."""
