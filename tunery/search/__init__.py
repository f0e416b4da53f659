"""Schedule rules and the search over them. Knows nothing of SQL, HTTP or queues."""
