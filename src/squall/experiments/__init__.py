"""The tables and figures of the BaRT and CNI papers, each under the paper's own attack and under the audit."""

from squall.experiments.catalogue import EXPERIMENTS
from squall.experiments.running import reproduce

__all__ = ["EXPERIMENTS", "reproduce"]
