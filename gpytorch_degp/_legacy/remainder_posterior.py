"""A name that release 2 had for a base class of the strategy."""

from ..prior_part.fitting import FitsPriorPart as WithRemainder

__all__ = ["WithRemainder"]
