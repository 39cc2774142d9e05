"""Every call that differs between operating systems: locks, links, signals, flushing and processes."""
