from tests.support.targets import change, place

__all__ = ["change", "place"]
