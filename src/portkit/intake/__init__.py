"""From what the user named, and their options, to a checkpoint that has been read."""
