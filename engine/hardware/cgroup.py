"""The control groups that limit this process, in cgroup v1 and v2.

A container sees its host's memory and cores, and meets its own limits only by being killed or throttled.
"""

from pathlib import Path, PurePosixPath

_PROC = Path("/proc/self")


def groups(controller: str) -> list[Path]:
    """The folders of this process's group and of each visible group above it, all of whose limits apply.

    `controller` is such as "memory" or "cpu". The list is empty on a system with no cgroups.
    """
    # A line is "ID:controllers:path". The v2 line names no controller, and covers those not in v1.
    memberships = [line.split(":", 2) for line in _text(_PROC / "cgroup").splitlines()]
    paths = {name: PurePosixPath(path) for _, names, path in memberships for name in names.split(",")}
    in_v1 = controller in paths
    if (path := paths.get(controller if in_v1 else "")) is None:
        return []
    for line in _text(_PROC / "mountinfo").splitlines():
        fields = line.split(" ")
        root, mount, kind, options = fields[3], Path(fields[4]), fields[-3], fields[-1].split(",")
        if (kind == "cgroup" and controller in options) if in_v1 else kind == "cgroup2":
            # A container's mount often starts at its own group, and hides those above.
            visible = path.is_relative_to(root) and ".." not in path.parts
            inner = path.relative_to(root) if visible else PurePosixPath()
            return [mount / folder for folder in (inner, *inner.parents)]
    return []


def numbers(group: Path, *files: str) -> list[int] | None:
    """The numbers in those files of a group, in order. None if a file is missing or says "no limit"."""
    contents = [_text(group / name).split() for name in files]
    words = [word for content in contents for word in content]
    return [int(word) for word in words] if all(contents) and all(map(str.isdecimal, words)) else None


def statistics(group: Path, file: str) -> dict[str, int]:
    """A file with a name and a count on each line, such as memory.stat."""
    return {name: int(count) for name, count in map(str.split, _text(group / file).splitlines())}


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
