"""The options and files that several commands take."""
