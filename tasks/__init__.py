"""Prefect tasks, a file a stage, installed as `tensordrift.tasks`. Each is a thin call into the library."""
