"""Checks that an output holds the model that it was made from."""
