"""What this machine has: its devices, its cores and its container's limits."""
