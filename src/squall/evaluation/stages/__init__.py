"""The attacks of an audit. A stage is a function of a `Search`, which runs attacks and offers what they find."""
