"""The error that tells a user's mistake from a fault in Squall."""


class InputError(ValueError):
    """Something that the user gave cannot be used. The message names the cause and the cure."""
