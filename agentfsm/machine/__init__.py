"""Definitions, the tables, their guards and the records. No I/O, no clock, no async."""
