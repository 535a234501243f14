"""The machines that a replay buys from when the user has no config yet."""

from pathlib import Path

PATH = Path(__file__).with_suffix(".yaml")
DESCRIPTION = "common EC2 types at us-east-1 on-demand prices of 2026-07-20"
