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
  # The address of a Dask scheduler, whose workers then take the place of local ones. --dask sets this.
  dask: null

# What raw .bin files hold, and .npy files whose items have no type. The first entry that matches a file counts.
#   - match: "logits*.bin"    # the path inside the dump, or the file's name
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
  # A run is incomplete when a larger share of either side's outputs has no partner.
  max_unpaired: 0.1
  # What the target computes in, where that is coarser than its dumped dtypes: bfloat16, float16, tfloat32 and so on.
  # null: estimated from the run.
  precision: null

  # Fixed limits, in place of all the tests below. The first entry that matches a tensor's name counts.
  #   - match: "*.lm_head.*.output.0"
  #     rel_l2: 0.01      # at most
  #     cosine: 0.9999    # at least
  #     atol: 1.0e-3      # with rtol: abs(t - g) <= atol + rtol * abs(g) for every element
  #     rtol: 0.01
  #     exact: true       # equal values
  overrides: []

  # A tensor is a fault when its error is this many times what explains it: the error upstream, plus half a round-off.
  margins:
    gain: 4           # the output of a forward op, against its inputs and parameters
    gap: 6            # a forward tensor out of code that was not dumped, against those before it in its module
    backward: 6       # a gradient that flows between ops
    gradient: 10      # a parameter's gradient: a sum over all tokens, in which much cancels; twice, out of attention
    bias: 2.5         # the part of the error that is a scale or an offset, where that is most of it
    rows: 8           # the worst token or channel, against the worst upstream
    statistics: 8     # a tensor of which only the minimum, maximum, mean and norm are known; twice, backward
    noise_run: 3      # against the same tensor's error in --noise-run
    parameter: 6      # a parameter after updates, against the median of the others
    # These widen or bound the margins above.
    tiny: 4           # times, for a tensor of under 64 elements
    extremes: 3       # a change in the minimum or maximum counts this many times less than one in the norm
    drift: 0.1        # the error that each update may give a bias, relative to a typical weight matrix
    bound: 16         # round-offs allowed where nothing is known upstream, as in loose files
    wide_floor: 16    # float32 and float64 sums differ by their order: one op may add this many round-offs
    wide_bound: 2000  # and this takes the place of `bound`
    ceiling: 12       # times the bound: a forward pass this far off, with no op to blame, is incomplete

  # Op types that need more room, as patterns in any letter case. A module's type is its class.
  ops:
    # They choose, so that rounding can tip a near tie and put a few elements far off.
    choosing: ["*moe", "*moeblock*", "*moelayer*", "*moe*gate", "*gating*", "*router*", "*expert*",
               "*topk*", "*top_k*", "*sort*", "*.round*", "*.floor", "*.ceil", "*.sign"]
    # The same, in their gradients alone.
    kinked: ["*relu*", "*pool*", "*l1*loss*",
             "*.max*", "*.min*", "*.amax", "*.amin", "*clamp*", "*.clip*", "*.abs*", "*hard*", "*.where"]
    # Their output can be far smaller than their inputs, and keeps the inputs' absolute error.
    adding: ["*add", "*add_", "*add__", "*sub", "*sub_", "*sub__", "*mean*", "*avg*pool*", "*loss*", "*entropy*", "*reduce*"]
    summing: ["*sum", "*sumd"]
    # They turn absolute error into relative error.
    amplifying: ["*softmax*", "*exp", "*exp_", "*sigmoid*", "*tanh*", "*.sin", "*.cos", "*loss*", "*entropy*"]
    # An optimizer's step divides by numbers near zero. Its result is judged as a weight, in the next step.
    dividing: ["*addcdiv*", "*adam*", "*rmsprop*"]
    # They take a softmax of products, whose error grows with the size of the factors.
    attending: ["*attention*", "*attn*"]
    # One op, and many steps.
    recurrent: ["*lstm*", "*gru*", "*rnn*"]
    # They bring an Inf back in range, as the tanh of a GELU does with the cube before it.
    saturating: ["*tanh*", "*sigmoid*", "*softmax*", "*clamp*", "*.clip*"]
    # Matrix products, whose float32 operands a device may round to tfloat32 or bfloat16.
    products: ["*linear*", "*conv*d", "*matmul*", "*.addmm", "*.bmm", "*.mm", "*.baddbmm", "*.einsum", "dense"]

checkpoint:
  # A key passes with a relative L2 error up to this. 0: it must be equal, after rounding where the dtypes differ.
  tolerance: 0

# The scales of a compiled graph's quantised tensors. With one, codes are compared as (code - offset) * scale.
#   - match: conv2_quant_layer    # a pattern over the op that makes the codes, its tensor, or the quantising layer in it
#     scale: 0.0235
#     offset: 0
quantisation: []

# What each metric that --plugin names is given, beside the tensors, such as {TopK: {k: 5}}.
plugin_arguments: {}
