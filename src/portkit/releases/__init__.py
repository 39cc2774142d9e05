"""Many proven files from one source, with their card: the jobs, who runs them, and the upload."""
