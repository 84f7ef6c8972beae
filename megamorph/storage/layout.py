"""The paths and stage names within a study. docs/formats.md describes them."""

STAGES = ("ingest", "segment", "template", "register", "measure", "kernel")
SCAN_STAGES = ("ingest", "segment", "register")
GROUPS = ("images", "segmentations", "template", "registrations", "features", "kernels", "results", "records")

TEMPLATE_KEY = "template"  # The key of the frozen template's record
PENDING_TEMPLATE_KEY = "pending"  # The key of an unfinished build's record
REPORT_FILES = ("report.html", "report-shareable.html")
MNI_PATH = "template/mni"


def get_image_path(row_index: int) -> str:
    return f"images/{row_index}"


def get_segmentation_path(row_index: int) -> str:
    return f"segmentations/{row_index}"


def get_registration_path(row_index: int) -> str:
    return f"registrations/{row_index}"


def get_measures_path(row_index: int) -> str:
    return f"measures/{row_index}"


def get_template_path(iteration: int, generation: int) -> str:
    """Return the path of a template. `generation` counts its predecessors, so that it never overwrites one."""
    return f"template/round-{iteration}" + (f"-{generation}" if generation else "")


def get_velocities_path(iteration: int) -> str:
    return f"template/velocities-{iteration}"


def get_feature_set_stage(name: str) -> str:
    """Return the stage name under which the records of an external feature set are stored."""
    return f"add-{name}"
