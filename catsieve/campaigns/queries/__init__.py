"""Queries: the result tables of a campaign, and the filters and sort orders that select their rows."""
