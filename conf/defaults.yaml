# Every setting, with its default. A file given with --config needs only the keys that it changes.

resources:
  # Worker processes. null: one a core, as far as memory allows. 0: none, so work runs in the calling process.
  workers: null
  # Memory for all workers together. null: half of what is free, within the cgroup's limit.
  memory_mb: null
  # A worker that takes longer over one batch is killed, and the batch is retried.
  timeout_seconds: 1800
  # The wait before each retry of an I/O error or a dead worker.
  retry_delays_seconds: [0.5, 2]

# What raw .bin files hold, and .npy files whose items have no type. The first entry that matches a file counts.
#   - match: "logits*.bin"    # the path inside the dump, or the file's name
#     side: target            # optional; both sides by default
#     dtype: bfloat16
#     shape: [2, -1, 768]     # optional; flat by default; one -1 takes what is left
#     byte_order: little
raw_files: []

rules:
  # A run is incomplete when a larger share of either side's outputs has no partner.
  max_unpaired: 0.1
  # A tensor fails when its relative L2 error is above this many round-offs of the coarser dtype.
  margin: 16

checkpoint:
  # A key passes with a relative L2 error up to this. 0: it must be equal, after rounding where the dtypes differ.
  tolerance: 0
