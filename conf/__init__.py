"""Default settings and examples, installed as `tensordrift.conf`."""
