"""From a hub id or a folder to the decoder's weights."""
