from .exceptions import MegamorphError
from .report.html import Report
from .study import Study
from .workflows.analyses.results import AnalysisResult
from .workflows.check import CheckResult, check
from .workflows.pairwise import PairwiseRegistration, register
from .workflows.prediction.results import Fit
from .workflows.prediction.saved_model import Model, load_model
from .workflows.run import RunResult

__version__: str

__all__ = [
    "AnalysisResult",
    "CheckResult",
    "Fit",
    "MegamorphError",
    "Model",
    "PairwiseRegistration",
    "Report",
    "RunResult",
    "Study",
    "check",
    "load_model",
    "register",
]
