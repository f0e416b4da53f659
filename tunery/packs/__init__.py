"""Candidates in one file, to check and time on a machine with no network."""

# Of the results that a pack writes.
RESULTS_FORMAT = 1
PLAN_FILE = "plan.json"
SITE_FOLDER = "site"
