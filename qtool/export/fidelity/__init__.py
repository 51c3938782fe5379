"""How close an output is to the model that it was made from, and the gate on that."""
