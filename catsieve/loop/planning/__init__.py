"""Planning: fit the surrogate on a campaign's results, and select the next candidates."""
