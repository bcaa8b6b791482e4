"""The error that tells a user's mistake from a fault in Squall, and the words for any other."""

# Enough for the cause. PyTorch's messages may go on for pages.
MOST_CHARACTERS = 160


class InputError(ValueError):
    """Something that the user gave cannot be used. The message names the cause and the cure."""


def error_words(error: object) -> str:
    return f"{type(error).__name__}: {error!s:.{MOST_CHARACTERS}}"
