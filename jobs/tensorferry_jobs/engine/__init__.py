"""The third seam: the engine batches, submits and retries. A job only says what its tasks are."""

# For processes that are ours. A model's thousands of small objects are freed without the
# collector, and at Python's defaults it spends a fifth of a run looking at them.
GC_THRESHOLDS = 200_000, 20, 100
