import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from portkit.system import workspace

pytestmark = pytest.mark.quick


def test_a_kill_between_renames_never_mixes_shards_and_is_completed_later(tmp_path, monkeypatch):
    names, rename = ["m-1", "m-2", "m-3"], Path.replace

    def die_at_the_third(source, target):
        if target.name == "m-3":
            raise SystemExit
        return rename(source, target)

    for name in names:
        (tmp_path / name).write_text("old")
    monkeypatch.setattr(Path, "replace", die_at_the_third)
    with pytest.raises(SystemExit), workspace.workspace(tmp_path) as folder:
        for name in names:
            (folder / name).write_text("new")
        workspace.move_into_place(folder, {name: name for name in names}, entry="m-1")
    assert not (tmp_path / "m-1").exists()
    monkeypatch.undo()
    with workspace.workspace(tmp_path):
        pass
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == dict.fromkeys(names, "new")


def test_a_killed_runs_folder_is_swept_and_a_live_one_is_not(tmp_path):
    hold = "with workspace(Path(sys.argv[1])) as f: (f / 'part').touch(); print(f, flush=True); input()"
    code = f"import sys\nfrom pathlib import Path\nfrom portkit.system.workspace import workspace\n{hold}"
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], stdin=-1, stdout=-1, text=True) as other:
        theirs = Path(other.stdout.readline().strip())
        with workspace.workspace(tmp_path):
            assert (theirs / "part").exists()
        other.kill()
    with workspace.workspace(tmp_path) as ours:
        assert list(tmp_path.iterdir()) == [ours]


def test_a_run_that_has_yet_to_take_its_lock_is_left_alone_for_a_while(tmp_path):
    (starting := tmp_path / f"{workspace.PREFIX}new").mkdir()
    with workspace.workspace(tmp_path):
        assert starting.exists()
    os.utime(starting, (1e9, 1e9))
    with workspace.workspace(tmp_path):
        assert not starting.exists()


def test_a_run_that_publishes_meanwhile_waits_for_the_whole_set(tmp_path, monkeypatch):
    rename, landed = Path.replace, []

    def publish(text):
        with workspace.workspace(tmp_path) as folder:
            for name in "ab":
                (folder / name).write_text(text)
            workspace.move_into_place(folder, {name: name for name in "ab"})

    def let_the_other_in(source, target):
        landed.append(rename(source, target).read_text())
        if len(landed) == 1:
            other.start()
            other.join(0.5)

    other = threading.Thread(target=publish, args=["second"])
    monkeypatch.setattr(Path, "replace", let_the_other_in)
    publish("first")
    other.join()
    assert landed == ["first", "first", "second", "second"]


def test_runs_side_by_side_keep_their_folders_and_publish_whole_sets(tmp_path):
    def publish(number):
        with workspace.workspace(tmp_path) as folder:
            for name in "abc":
                (folder / name).write_text(str(number))
            workspace.move_into_place(folder, {name: name for name in "abc"})

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(publish, range(60)))
    assert len({(tmp_path / name).read_text() for name in "abc"}) == 1
