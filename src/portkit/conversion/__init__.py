"""One conversion: resolve, read, stage, select patches, run upstream, check, publish."""
