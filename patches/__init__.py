"""One upstream defect a file: why, when it applies, and its hooks."""
