"""What surrounds a call: how torch runs it, what `with` blocks have chosen, and the checks of its arguments."""
