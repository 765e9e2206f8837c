from tests.support.webhooks import receiver

__all__ = ["receiver"]
