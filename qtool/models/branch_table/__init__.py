"""Writes the table of integers that describes a decoder's branches to csrc/branch_table.h."""
