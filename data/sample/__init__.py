"""The demo's dumps, installed as `tensordrift.sample`.

Written by msprobe 26.2.0 with torch 2.13 on a CPU: a small GPT-2 with its MLPs sharded over 4 ranks, forward only.
The target is bfloat16 and the golden float32. In the target, rank 2 scales its shard of one weight by 2.
"""

PLANTED_FAULT = (2, "Torch.addmm.3.forward")  # rank, op
