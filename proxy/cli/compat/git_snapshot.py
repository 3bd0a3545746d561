"""Copies schema files from a Git commit without changing the repository."""

import os
import subprocess
from collections.abc import Collection
from functools import cache
from pathlib import Path, PurePath, PurePosixPath

from proxy.registry.errors import RegistryError

_SYMLINK_MODE, _SUBMODULE_MODE = "120000", "160000"
_HOOK_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
"""Git sets these for a hook. They would make any working directory the repository's root."""


def export_snapshot(
    git_ref: str, path: Path, suffixes: Collection[str], temporary_directory: Path
) -> tuple[Path, Path]:
    """Write the files with `suffixes` that `path` may use at `git_ref` to `temporary_directory`.

    Return the root of the copy, and the equivalent of `path` in it, which may not exist.
    Raise RegistryError if the commit cannot be read, or does not contain all of `path`.
    """
    repository, relative_path = _find_repository(path)
    root = temporary_directory.resolve() / "tree"
    root.mkdir()
    if (tree_id := _resolve_tree(repository, git_ref)) is None:
        return root, root / relative_path
    # Unlike `git archive`, a separate index also exports files that are marked `export-ignore`.
    index_file = temporary_directory / "index"
    _run_git(repository, "read-tree", tree_id, index_file=index_file)
    listing = _run_git(repository, "ls-files", "--stage", "-z", index_file=index_file)
    modes = {
        PurePosixPath(entry.partition("\t")[2]): entry.partition(" ")[0]
        for entry in listing.split("\0")[:-1]
    }
    links = [
        name
        for name, mode in modes.items()
        if mode in (_SYMLINK_MODE, _SUBMODULE_MODE) and _are_nested(name, relative_path)
    ]
    # A file can reference its registry, which for <type>/<version>.json is two levels higher.
    scope = relative_path if path.is_dir() else relative_path.parent.parent
    names = [
        f"{name}\0"
        for name, mode in modes.items()
        if mode == _SYMLINK_MODE
        or name == relative_path
        or (name.suffix.lower() in suffixes and (links or name.is_relative_to(scope)))
    ]
    arguments = (
        "checkout-index",
        "--ignore-skip-worktree-bits",
        f"--prefix={root}/",
        "--stdin",
        "-z",
    )
    _run_git(repository, *arguments, index_file=index_file, input_text="".join(names))
    submodules = [name for name, mode in modes.items() if mode == _SUBMODULE_MODE]
    for name in links:
        if not (target := (root / name).resolve()).is_relative_to(root):
            raise RegistryError(f"{git_ref}:{name}: is a symlink to a path outside the repository")
        for submodule in submodules:
            if _are_nested(root / submodule, target):
                raise RegistryError(f"{git_ref}:{submodule}: is a submodule; run compat inside it")
    return root, root / relative_path


@cache
def find_repository_path(path: Path) -> str:
    """Return `path` relative to the root of its repository, or unchanged outside a repository."""
    try:
        return str(_find_repository(path.resolve())[1])
    except RegistryError:
        return path.as_posix()


def _are_nested(first: PurePath, second: PurePath) -> bool:
    return first.is_relative_to(second) or second.is_relative_to(first)


def _find_repository(path: Path) -> tuple[Path, PurePosixPath]:
    """Return the root of the work tree, and `path` relative to it."""
    path = Path(os.path.abspath(path))
    # A symlink is not followed, because its target may differ in the other commit.
    directory = path if path.is_dir() and not path.is_symlink() else path.parent
    root = Path(_run_git(directory, "rev-parse", "--show-toplevel").removesuffix("\n"))
    if directory.is_relative_to(root):
        return root, PurePosixPath(path.relative_to(root))
    prefix = _run_git(directory, "rev-parse", "--show-prefix").removesuffix("\n")
    return root, PurePosixPath(prefix, path.relative_to(directory))


def _resolve_tree(repository: Path, git_ref: str) -> str | None:
    """Return the id of the commit's tree, or None for HEAD before the first commit."""
    try:
        commit_id = _run_git(repository, "rev-parse", "--verify", "--end-of-options", git_ref)
        return _run_git(
            repository, "rev-parse", "--verify", f"{commit_id.strip()}^{{tree}}"
        ).strip()
    except RegistryError:
        if git_ref == "HEAD" and not _run_git(repository, "rev-list", "--all", "--max-count=1"):
            return None
        raise RegistryError(
            f"--against {git_ref}: no such commit in {repository}; fetch it first"
        ) from None


def _run_git(
    directory: Path, *arguments: str, index_file: Path | None = None, input_text: str = ""
) -> str:
    environment = {key: value for key, value in os.environ.items() if key not in _HOOK_VARIABLES}
    if index_file:
        environment["GIT_INDEX_FILE"] = str(index_file)
    try:
        process = subprocess.run(
            ["git", "-C", directory, *arguments],
            input=os.fsencode(input_text),
            capture_output=True,
            env=environment,
            check=False,
        )
    except OSError as error:
        raise RegistryError(f"--against: cannot run git: {error.strerror}") from None
    if process.returncode:
        cause = os.fsdecode(process.stderr).strip().partition("\n")[0]
        raise RegistryError(f"--against: git {arguments[0]} failed in {directory}: {cause}")
    return os.fsdecode(process.stdout)
