"""Random programs thick with views, writes and custom ops, and the means to judge opreg by them.

tally = campaign(Runner("mine", lambda fn, examples: ...), range(200))
assert tally.passed, str(tally)
"""

from tests.fuzz.programs.campaign import Tally, campaign
from tests.fuzz.programs.checking import check
from tests.fuzz.programs.generator import FEATURES, generate
from tests.fuzz.programs.runners import GRAPH, RUNNERS, Runner

__all__ = ["FEATURES", "GRAPH", "RUNNERS", "Runner", "Tally", "campaign", "check", "generate"]
