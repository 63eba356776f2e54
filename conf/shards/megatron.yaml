# Megatron-Core's tensor-parallel layers. Use it as `--shards megatron` when every rank is in one tensor-parallel group.
# For any other layout, write a file with `preset: megatron` and a mesh. Megatron's own order of ranks is
# {pp: .., dp: .., cp: .., tp: ..}.
#
# Activations need no rule: their shapes tell how they are cut, also under sequence parallelism.

mesh: {tp: -1}
tensors:
  # Column-parallel. Q, K and V are interleaved by query group, so a plain cut keeps them in order.
  "*.word_embeddings.*.weight": shard 0
  "*.output_layer.*.weight": shard 0
  "*.linear_qkv.*.weight": shard 0
  "*.linear_qkv.*.bias": shard 0
  # Row-parallel. Their biases are replicated.
  "*.linear_proj.*.weight": shard 1
  "*.linear_fc2.*.weight": shard 1
  # `shard 0 groups 2` under a gated activation, and `shard 0` under any other. The values tell which.
  "*.linear_fc1.*.parameters.*": auto
  "*.linear_fc1.*.update.*": auto
  # With fewer query groups than ranks, ranks share a key and a value, and each has a term of their gradients.
  "*.core_attention.*.backward.*.output.*": auto
  "*.k_layernorm.*.backward.*": auto
  # A layer hands on its bias to be added later. Under sequence parallelism, each rank has a term of its gradient.
  "*.backward.*.input.1": auto
  # Gradients are dumped before they are reduced over data-parallel and sequence-parallel ranks.
  "*.parameters_grad.*": auto
