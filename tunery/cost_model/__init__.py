"""The model that ranks candidates. Knows nothing of SQL, HTTP or queues."""
