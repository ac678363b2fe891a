"""The HTTP app on Ray Serve: one front that holds the guards, and replicas that hold the model."""
