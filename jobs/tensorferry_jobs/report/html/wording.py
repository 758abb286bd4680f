"""What the page's words mean, for a reader who has never seen the manual."""

from tensorferry_jobs.report.steps import Step

MEANINGS = {
    "failed": "The job has no result for it, or what the store holds of it is corrupt or lost.",
    "damaged": "The original cannot be read as its format, or passes a limit.",
    "known damage": "The store holds an original that cannot be read as its format. "
    "This leaves the exit code alone.",
    "warning": "Something needs a look. This leaves the exit code alone.",
    "to do": "The run left this work undone.",
    "done": "The job did its work.",
    "unchanged": "There was nothing to do.",
    "skipped": "The job does not apply to it, or left it alone on purpose.",
}

_NO_OUTPUT = "This run made no output for these. Any that an earlier run made is still there."
_FAILED = {
    "migrate": "Keep the originals: this run may not have stored them. Earlier revisions stay.",
    "copy": "Keep the first store: the target lacks these, or some of their revisions.",
    "verify": "Keep the originals: the store may not be able to give them back.",
    "restore": "Do not take what the target has under these names for the store's bytes.",
    "export": _NO_OUTPUT,
    "scrub": _NO_OUTPUT,
    "delete-originals": "These files were not deleted.",
    "prune": "What these models still need was not removed.",
    "repair": "These are not mended yet.",
    "forget": "Bytes that were to be forgotten may still be in the store.",
}
_DAMAGED = {
    "migrate": "The bytes are stored all the same, and `restore` gives them back as they were.",
    "verify": "The damage was in the originals when they were stored.",
    "restore": "The target has the bytes as they were stored, damage included.",
}


def fate(step: Step, label: str, are_stored: bool) -> str:
    """What became of the bytes of a step's models that have this label.

    `are_stored` says whether each of their results names a revision.
    """
    if label == "warning":
        return ""
    if step.dry_run:
        return "This was a dry run, so it changed nothing."
    is_stored_anyway = label == "damaged" and step.job == "migrate" and are_stored
    is_kept = label == "known damage" or is_stored_anyway
    return (_DAMAGED if is_kept else _FAILED).get(step.job, "")


def tagged(count: int, label: str) -> str:
    joint = {"known damage": "with ", "warning": "with a "}.get(label, "")
    return f"{count:,} {joint}{label}"
