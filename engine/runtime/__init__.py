"""From prompts to passes, and from passes to logits."""
