"""What the suites share: options, model shapes, requests, timing loops and processes."""
