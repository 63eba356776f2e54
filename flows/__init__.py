"""Prefect flows, installed as `tensordrift.flows`."""
