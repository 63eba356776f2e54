# For `--shards`: the layout of parallel_model.py. Everything else follows from shapes.
mesh: {dp: 2, tp: 2}
tensors:
  "*.qkv.local.*.weight": {tp: shard 0 groups 3}
  "*.gate_up.local.*.weight": {tp: shard 0 groups 2}
  "*.out.local.*.forward.*.output.0": {tp: partial}
  "*.down.local.*.forward.*.output.0": {tp: partial}
  "*.qkv.local.*.backward.*.output.0": {tp: partial}
  "*.gate_up.local.*.backward.*.output.0": {tp: partial}
  "*.parameters_grad.*": {dp: partial}
