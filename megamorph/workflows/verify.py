"""Detection of missing or corrupt data in a study."""

from megamorph.pipeline.verify import DamagedItem, verify_study
from megamorph.workflows.context import StudyContext

__all__ = ["DamagedItem", "find_damaged_data"]


def find_damaged_data(context: StudyContext) -> list[DamagedItem]:
    """Check every stored array against its record, and return the damaged ones. The next run recomputes them."""
    with context.open_executor() as executor, context.acquire_lease("verify"):
        return verify_study(context.read_snapshot(), executor)
