"""`AccessPolicy`: the permission checks on every file, URL and remote model that a program's text names."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from neurodl.errors import DataError, Error
from neurodl.runtime.options import Options

PERMISSIONS = {
    "remote": "name a remote model",
    "network": "fetch a URL",
    "write": "write outside the working directory, or a hidden file in it,",
}
# The files in which common tools store keys and passwords.
_CREDENTIAL_PATH_PATTERN = (
    r"/(\.(ssh|aws|azure|gnupg|kube|docker|config/(gcloud|gh))/.*"
    r"|\.(env(\.[^/]*)?|envrc|netrc|pgpass|npmrc|pypirc|git-credentials)"
    r"|huggingface/(token|stored_tokens)|neurodl/config\.toml)$"
)


class AccessPolicy:
    def __init__(self, options: Options) -> None:
        self._permissions, self._no_files = options.allow, options.no_files
        names = filter(None, (options.config, os.environ.get("NEURODL_CONFIG")))
        self._configuration_paths = {os.path.realpath(os.path.expanduser(name)) for name in names}
        # A hook that raises an error if an input of the execution matches the output path.
        self.check_output: Callable[[Path], None] = lambda path: None
        self._input_paths: set[str] = set()
        self._written_paths: set[str] = set()

    def require_file_access(self, name: str | Path) -> None:
        """Raise under `--no-files`. Call it before any disk access, so that the error does not reveal what exists."""
        if self._no_files:
            raise DataError(f"cannot use {str(name)!r}: file access is switched off (`--no-files`)")

    def check_model_path(self, name: str, directory: Path) -> None:
        """Raise under `--no-files` if the model `name` is a path. `directory` is that of the program."""
        # A relative path looks like a Hub model id, so check whether the directory exists.
        paths = directory / name, Path(name)
        if self._no_files and (name.startswith(("/", "~", ".")) or any(map(os.path.isdir, paths))):
            self.require_file_access(name)

    def require_permission(self, permission: str, action: str) -> None:
        if permission not in self._permissions:
            raise Error(
                f"{action}: a program may not {PERMISSIONS[permission]} unless you allow it with `--allow {permission}`"
            )

    def find_input(self, name: str, directory: Path) -> Path:
        """Return the readable path of `name` in the program's `directory`, or else in the working directory."""
        self.require_file_access(name)
        for path in (directory / name, Path(name)):
            if os.path.exists(path):
                self._input_paths.add(os.path.realpath(path))
                return self.check_readable(path)
        raise DataError(f"cannot find {name!r} beside the program or in the working directory")

    def check_readable(self, path: Path) -> Path:
        """Return `path`, or raise `DataError` if it is a process environment, a credentials file or a device."""
        self.require_file_access(path)
        real_path = os.path.realpath(path)
        if real_path.startswith("/proc/") and real_path.endswith("/environ"):
            raise DataError(f"cannot read {str(path)!r}: a program may not read the environment")
        paths = f"/{path}\n{real_path}".replace(os.sep, "/")
        if real_path in self._configuration_paths or re.search(_CREDENTIAL_PATH_PATTERN, paths, re.MULTILINE):
            raise DataError(f"cannot read {str(path)!r}: a program may not read credentials")
        # A device may produce unbounded data, or be the user's terminal or disk.
        if str(path) not in ("/dev/stdin", os.devnull) and (path.is_char_device() or path.is_block_device()):
            raise DataError(f"cannot read {str(path)!r}: a program may not read a device")
        return path

    def check_writable(self, name: str) -> Path:
        """Return the resolved path of `name`, or raise if the program may not write it."""
        self.require_file_access(name)
        if "\0" in name:
            raise DataError(f"cannot write {name!r}: the path contains a null character")
        path, cwd = Path(os.path.realpath(name)), Path.cwd().resolve()
        # Hidden paths such as .git, .venv and .bashrc contain code that other tools execute.
        if not path.is_relative_to(cwd) or any(segment[0] == "." for segment in path.relative_to(cwd).parts):
            self.require_permission("write", f"cannot write {name!r}")
        if str(path) not in self._written_paths:
            if str(path) in self._input_paths:
                raise DataError(f"cannot write {name!r}: it is also an input")
            self.check_output(Path(name))
            self._written_paths.add(str(path))
        return path
