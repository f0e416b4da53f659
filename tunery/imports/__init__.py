"""Taking in the records of MetaSchedule work folders."""
