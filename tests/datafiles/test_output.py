"""The one way that commands write a file."""

import errno
import stat

import pytest

from engine.datafiles.output import check_output, write_output
from engine.errors import SettingError


def is_own(path):
    return path.read_text().startswith("own")


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "out").write_text("own, old")
    return tmp_path / "out"


def test_a_full_disk_leaves_the_old_file_and_no_draft(path):
    def content():
        yield b"own, new"
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(SettingError, match="No space left"):
        write_output(path, content(), replaces=is_own)
    assert path.read_text() == "own, old" and list(path.parent.iterdir()) == [path]


def test_another_file_is_kept_even_if_it_appears_during_the_writing(path):
    def content():
        path.write_text("notes")
        yield b"own, new"

    with pytest.raises(SettingError, match="holds something else"):
        write_output(path, content(), replaces=is_own)
    assert path.read_text() == "notes"


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_an_input_is_refused_under_any_name(path, link):
    getattr(other := path.with_name("other"), link)(path)
    for out, source in [(other, path), (path, other), (path.parent / ".." / path.parent.name / "out", path)]:
        with pytest.raises(SettingError, match="this command reads it"):
            write_output(out, "own, new", replaces=is_own, inputs=[None, path.with_name("absent"), source])
    assert path.read_text() == "own, old"


def test_a_link_and_a_mode_are_kept_and_a_new_file_can_be_private(path):
    path.chmod(0o640)
    (link := path.with_name("link")).symlink_to(path)
    write_output(link, "own, né", replaces=is_own, private=True)
    assert link.is_symlink() and (path.read_bytes(), mode(path)) == ("own, né".encode(), 0o640)
    write_output(new := path.with_name("new"), b"own", replaces=is_own, private=True)
    assert mode(new) == 0o600


def test_a_place_that_cannot_take_a_file_is_refused_beforehand(path):
    for out, cause in [
        (path.parent, "not a regular file"),
        (path.with_name("absent") / "out", "folder is missing"),
    ]:
        with pytest.raises(SettingError, match=cause):
            check_output(out, replaces=is_own)
