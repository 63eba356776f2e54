"""How work is done: workers, batches, scratch files, retries and resuming. It knows no stage."""
