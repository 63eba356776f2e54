# Every setting, with its default. A file given with --config needs only the keys that it changes.

# Compute each op again from its own inputs, where the dump has them. --no-recompute sets this.
recompute: true

# Pair the same samples, where the runs were batched differently and the dumps hold the model's inputs.
by_samples: true

# Patterns over the names of the tensors that are logits or log-probabilities. With none, they are recognised.
logits: []

resources:
  # Worker processes. null: one a core, as far as memory allows. 0: none, so work runs in the calling process.
  workers: null
  # Memory for all workers together. null: half of what is free, within the cgroup's limit.
  memory_mb: null
  # A worker that takes longer over one batch is killed, and the batch is retried.
  timeout_seconds: 1800
  # The wait before each retry of an I/O error or a dead worker.
  retry_delays_seconds: [0.5, 2]
  # The address of a Dask scheduler, whose workers then take the place of local ones. --dask sets this.
  dask: null

# What raw .bin files hold, and .npy files whose items have no type. The first entry that matches a file counts.
#   - match: "logits*.bin"    # the file's name, or the end of its path
#     side: target            # optional; both sides by default
#     dtype: bfloat16
#     shape: [2, -1, 768]     # optional; flat by default; one -1 takes what is left
#     byte_order: little
raw_files: []

# Which runner each side is, where its Polygraphy file holds several. 0 is the first, and -1 the last.
polygraphy:
  target_runner: 0
  golden_runner: -1

rules:
  # A run is incomplete when a larger share of either side's outputs, in any step and rank, has no partner.
  # The model's results always need one, unless this is 1.
  max_unpaired: 0.1
  # What the target computes in, where that is coarser than its dumped dtypes: bfloat16, float16, tfloat32 and so on.
  # null: estimated from the run.
  precision: null
  # The codes that a weight may be rounded to, where the dump does not declare them: int2 to int8, and 8-bit floats.
  # A scale that is twice too large makes int7 of int8, so list only what you use. []: no weight may be quantised so.
  grids: [int8, int4, float8_e4m3fn, float8_e4m3fnuz, float8_e5m2]

  # Fixed limits, in place of all the checks. The first entry that matches a tensor's name counts.
  #   - match: "*.lm_head.*.output.0"
  #     rel_l2: 0.01      # at most
  #     cosine: 0.9999    # at least
  #     atol: 1.0e-3      # with rtol: abs(t - g) <= atol + rtol * abs(g) for every element
  #     rtol: 0.01
  #     exact: true       # equal values
  #   - match: "*logits"  # means over the tokens of logits or log-probabilities:
  #     softmax_kl: 1.0e-3       # at most
  #     top_agreement: 0.98      # at least
  #     logprob_gap: 0.05        # at most
  #     importance_ratio: 0.01   # at most this far from 1
  overrides: []

  # Lower ones find smaller faults, and raise more false alarms. docs/diagnosis.md gives the checks that they set.
  margins:
    # An op's output may be this many times as far off as what lies upstream of it. The limits for gradients, for
    # statistics, for a bias and for a bad token are fixed multiples of it.
    gain: 4
    # The round-offs allowed where nothing is known upstream, as in loose files; 125 times as many in float32.
    bound: 16
    # With --noise-run, a tensor may be this many times as far off as it is there.
    noise_run: 3
    # An op's own error may be this many times its rounding; that of one token or channel, three times as much.
    local: 3

  # Op types that need more room. A module's type is its class. `builtin` stands for the types that tensordrift knows,
  # by the whole words in their names. Any other entry is a pattern, in any letter case: [builtin, "*Dispatcher"].
  # A list without `builtin` takes the place of the known types.
  ops:
    # They choose, so that rounding can tip a near tie and put a few elements far off: routers, experts, top-k, sorts.
    choosing: [builtin]
    # They take a softmax of products, whose error grows with the size of the factors: attentions.
    attending: [builtin]

checkpoint:
  # A key passes with a relative L2 error up to this. 0: it must be equal, after rounding where the dtypes differ.
  tolerance: 0
  # false: it is a fault to round the few keys that the golden keeps wider than the rest, such as float32 norms.
  allow_narrowing: true

# The scales of a compiled graph's quantised tensors. With one, codes are compared as (code - offset) * scale.
#   - match: conv2_quant_layer    # a pattern over the op that makes the codes, its tensor, or the quantising layer in it
#     scale: 0.0235
#     offset: 0
quantisation: []

# What each metric that --plugin names is given, beside the tensors, such as {TopK: {k: 5}}.
plugin_arguments: {}
