import numpy as np

GAIN = 3
TABLE = np.arange(4.0)


def amplified(x):
    return GAIN * x


def factorial(n):
    return 1 if n < 2 else n * factorial(n - 1)


def never_reached():
    return "THIS FUNCTION IS NOT REACHED"
