"""The campaign's database and files, and the candidate state that is derived from them."""
