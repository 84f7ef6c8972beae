from .context import StudyContext as StudyContext
