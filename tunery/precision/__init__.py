"""The search for each layer's precision: the least measured time within a bound on the error."""
