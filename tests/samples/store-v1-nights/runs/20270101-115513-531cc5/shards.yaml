# The placements that were inferred from shapes and values. Check them against the model, and give this file
# to --shards from then on. Tensors that are not listed are replicated. After a fault, they may be wrong.
mesh: {x: 2}
tensors:
  "Module.layers.{n}.gate_up.Linear.forward.{n1}.parameters.weight": {x: shard 0 groups 2}
  "Module.layers.{n}.gate_up.Linear.forward.{n1}.output.0": {x: shard 2 groups 2}
  "Module.layers.{n}.act.SwiGLU.forward.{n1}.input.0": {x: shard 2 groups 2}
  "Module.layers.{n}.act.SwiGLU.forward.{n1}.output.0": {x: shard 2}
  "Module.layers.{n}.down.local.Linear.forward.{n1}.input.0": {x: shard 2}
  "Module.layers.{n}.down.local.Linear.forward.{n1}.parameters.weight": {x: shard 1}
  "Module.layers.{n}.down.local.Linear.forward.{n1}.output.0": {x: partial}
  "Module.layers.{n}.down.RowParallel.forward.{n1}.input.0": {x: shard 2}
