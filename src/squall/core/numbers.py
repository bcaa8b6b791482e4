"""Numbers as people type them. It needs no PyTorch, so that the command line can use it at once."""

from fractions import Fraction

from squall.core.errors import InputError


def fraction(text: str) -> Fraction:
    """From a whole number or a decimal, or one of those over another, as in 0.5/255."""
    numerator, bar, denominator = text.replace(" ", "").partition("/")
    try:
        return Fraction(numerator) / Fraction(denominator if bar else 1)
    except (ValueError, ZeroDivisionError):
        raise InputError('it should be a number, or a fraction such as "8/255"') from None
