from .maths import *  # noqa: F403
