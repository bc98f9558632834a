"""Keeps a command under `ray job submit --working-dir` from writing to a folder that Ray will delete."""

from pathlib import Path

from ..errors import UsageError


def check_kept(flag: str, path: Path) -> None:
    """Raises `UsageError` if the path is in Ray's copy of a job's working directory."""
    if "/runtime_resources/working_dir_files/" in str(path.resolve()):
        raise UsageError(
            f"{flag} {path} is in Ray's copy of the job's working directory, which never comes back to you. "
            f"Pass an absolute path on storage that outlives the job, such as {flag} /shared/{path.name or 'out'}."
        )
