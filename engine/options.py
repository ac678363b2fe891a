"""Defaults that the library and the commands share. Quick to import."""

DEFAULT_MODEL = "Qwen/Qwen3.5-4B"
MAX_DEPTH = 64
MAX_QUESTIONS = 1024
MAX_QUEUE = 1024
MAX_REQUEST_TOKENS = 262_144
