"""The engines that forkscore is timed against."""
