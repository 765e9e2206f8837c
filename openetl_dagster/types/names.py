"""Tells whether two names are the same name, spelled in different ways."""

import unicodedata


def bare_name(name: str) -> str:
    """The name without letter case, spaces and punctuation: `Customer Email` and `customer_email` give the same."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    # Marks stay, since many scripts write their vowels with them.
    return "".join(character for character in folded if unicodedata.category(character)[0] in "LNM") or folded
