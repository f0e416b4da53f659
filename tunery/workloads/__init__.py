"""What can be tuned: the operator catalog and TIR functions."""
