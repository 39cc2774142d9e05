"""Talks to the Hugging Face hub: listings, downloads, and ranged reads."""
