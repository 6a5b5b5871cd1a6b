"""Nothing imports this before the save."""

SHIFT = 100


def shifted(x):
    return x + SHIFT
