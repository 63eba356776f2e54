"""Prefect tasks, a module a flow, installed as `tensordrift.tasks`. Each is a thin call into the library."""
