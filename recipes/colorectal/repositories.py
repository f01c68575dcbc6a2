"""Reading files from public Git repositories without checking them out."""

import subprocess
import tarfile
from collections.abc import Iterator
from pathlib import Path

RECIPE_DIRECTORY = Path(__file__).parent


def get_clone(clones_directory: Path, repository: str) -> Path:
    """Return the clone of the GitHub `repository` (owner/name), cloning it if it is missing."""
    clone = clones_directory / repository.replace("/", "+") / "repo"
    if not clone.exists():
        url = f"https://github.com/{repository}.git"
        subprocess.run(["git", "clone", "--bare", url, clone], check=True)
    return clone


def read_git_directory(clone: Path, revision: str, path: str) -> Iterator[tuple[str, bytes]]:
    """Yield the name and content of each file in the directory `path` at `revision`."""
    command = ["git", "-C", clone, "archive", f"{revision}:{path}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        with tarfile.open(fileobj=process.stdout, mode="r|") as archive:
            for member in archive:
                if member.isfile() and not member.name.startswith("."):
                    yield member.name, archive.extractfile(member).read()
        process.stdout.read()
