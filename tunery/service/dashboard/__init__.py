"""The dashboard: its files, and the routes that only they call. None of those is public."""
