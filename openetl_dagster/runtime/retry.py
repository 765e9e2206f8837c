"""Retries after transient errors."""

from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_attempt, wait_exponential_jitter

from openetl_dagster.config.pipeline import ErrorHandling
from openetl_dagster.runtime.observer import Observer
from openetl_dagster.types.errors import AdapterError


def retrying(policy: ErrorHandling, observer: Observer) -> Retrying:
    def announce(state: RetryCallState) -> None:
        assert state.outcome is not None
        retry = f"Retry {state.attempt_number} of {policy.max_retries} in {state.upcoming_sleep:.1f} s."
        observer.retrying(f"{state.outcome.exception()} {retry}")

    first = policy.retry_interval.total_seconds()
    return Retrying(
        retry=retry_if_exception(lambda error: isinstance(error, AdapterError) and error.retryable),
        stop=stop_after_attempt(policy.max_retries + 1),
        wait=wait_exponential_jitter(multiplier=first, max=policy.max_backoff.total_seconds(), jitter=first / 2),
        before_sleep=announce,
        reraise=True,
    )
