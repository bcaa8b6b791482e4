"""The release number, which results and checkpoints record."""

VERSION = "0.1.0"
