"""Exports for other programs: tables, structure files and directories of structure files."""
