"""The methods that choose a weight's codes, and the mathematics that they share."""
