"""The pipeline, and a module for each of its stages."""
