from .familiarity import learn_familiarity

__all__ = ["learn_familiarity"]
