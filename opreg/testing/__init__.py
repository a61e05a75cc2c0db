"""Checks for the authors of ops and of backends."""

from opreg.testing._checked import checked
from opreg.testing._conformance import BackendReport, check_backend
from opreg.testing._opcheck import opcheck
from opreg.testing._report import Fault, OpReport

__all__ = ["BackendReport", "Fault", "OpReport", "check_backend", "checked", "opcheck"]
