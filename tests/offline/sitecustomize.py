"""Python imports this at its start, which brings the guard into workers and commands."""

import offline_guard  # noqa: F401
