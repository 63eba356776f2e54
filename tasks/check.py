"""The tasks that a check of one dump has of its own. The others are a comparison's."""

from tensordrift.pipeline import check
from tensordrift.tasks.policy import task

discover = task("discover", retried=True)(check.discover)
judge = task("judge")(check.judge)
