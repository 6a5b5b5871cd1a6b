"""What a redirect gives for CuPy where there is no GPU: NumPy and SciPy, with CuPy's manners."""

from gpupickle.backends.cupy.standin import patches, saved

__all__ = ["patches", "saved"]
