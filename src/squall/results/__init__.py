"""What an audit found, as plain data and figures. `evaluation` makes these, and `reports` shows them."""
