"""The generic path: any causal language model, run by transformers."""
