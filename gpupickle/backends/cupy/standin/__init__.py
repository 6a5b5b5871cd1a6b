"""What a redirect gives for CuPy where there is no GPU: NumPy and SciPy, with CuPy's manners."""

__all__ = ["patches", "saved"]
