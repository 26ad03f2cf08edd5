"""Candidate sources: enumeration of slabs, dopants and sites, searches, structure files and plug-ins."""
