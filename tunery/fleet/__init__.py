"""What only a fleet needs: the queue on Redis, the tracker, and looking after a measurer."""
