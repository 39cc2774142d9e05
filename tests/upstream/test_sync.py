import io
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

from portkit import ConversionError, InputError, Reporter
from portkit.ports import bump
from portkit.runtime import build
from portkit.system import cache
from portkit.upstream import sync, tree
from tests.support import BEFORE_LORA_RENAME, BEFORE_NVFP4_FIX, ROOT, cli


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    return subprocess.run(
        ["git", "-C", folder, *identity, *arguments], check=True, capture_output=True, text=True
    ).stdout.strip()


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A local repository with two commits, as the remote of an empty cache."""
    (folder := tmp_path / "mirror").mkdir()
    git(folder, "init")
    commits = []
    for text in ("first", "second"):
        (folder / "file").write_text(text)
        git(folder, "add", ".")
        git(folder, "commit", "-m", text)
        commits.append(git(folder, "rev-parse", "HEAD"))
    monkeypatch.setenv("PORTKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PORTKIT_UPSTREAM_REMOTE", str(folder))
    return folder, commits


@pytest.fixture
def clone(tmp_path):
    """A git clone of the working tree, with an empty submodule."""
    folder = tmp_path / "clone"
    shutil.copytree(
        ROOT,
        folder,
        symlinks=True,
        ignore=shutil.ignore_patterns(".venv", ".git", "vendor", ".*cache", "__pycache__", "dist", "*.gguf"),
    )
    (folder / tree.SUBMODULE).mkdir(parents=True)
    git(folder, "init")
    git(folder, "update-index", "--add", "--cacheinfo", f"160000,{tree.pin()},{tree.SUBMODULE}")
    git(folder, "add", ".")
    git(folder, "commit", "-m", "copy")
    return folder


def test_the_gitlink_and_the_packages_pin_are_equal():
    assert git(ROOT, "ls-files", "--stage", "vendor").split() == ["160000", tree.pin(), "0", tree.SUBMODULE]


@pytest.mark.quick
def test_status_shows_the_pin_and_the_tree(run):
    done = run("upstream", "status")
    assert done.code == 0 and tree.pin() in done.out and str(ROOT / tree.SUBMODULE) in done.out


@pytest.mark.quick
def test_an_unknown_commit_comes_from_the_remote_and_then_needs_it_no_more(mirror):
    remote, commits = mirror
    assert (sync.ensure_tree(commits[0]) / "file").read_text() == "first"
    shutil.rmtree(remote)
    assert (sync.ensure_tree(commits[0]) / "file").read_text() == "first"
    with pytest.raises(ConversionError, match="PORTKIT_UPSTREAM_REMOTE"):
        sync.ensure_tree(commits[1])
    assert not tree.location(commits[1]).exists()


@pytest.mark.quick
@pytest.mark.parametrize("name", ["file", "untracked.py"])
def test_an_edited_tree_is_refused_and_kept(name, mirror):
    commit = mirror[1][0]
    (edited := sync.ensure_tree(commit) / name).write_text("mine")
    for obtain in (sync.ensure_tree, sync.sync):
        with pytest.raises(InputError, match=f"edited \\({name}\\)"):
            obtain(commit)
    assert edited.read_text() == "mine"


@pytest.mark.quick
@pytest.mark.parametrize("pattern", [".git/index", ".git/HEAD", "file", "**/*"])
def test_a_cached_tree_that_is_cut_short_is_restored(pattern, mirror):
    folder = sync.ensure_tree(commit := mirror[1][0])
    for path in filter(lambda each: each.is_file(), folder.glob(pattern)):
        path.chmod(0o644)
        os.truncate(path, path.stat().st_size // 2)
    assert (sync.ensure_tree(commit) / "file").read_text() == "first" and tree.status(commit).state == "clean"


@pytest.mark.skipif(os.geteuid(), reason="only root can give a folder away")
def test_another_users_tree_is_not_taken_for_a_damaged_one(mirror):
    os.chown(folder := sync.ensure_tree(commit := mirror[1][0]), 1, 1)
    with pytest.raises(InputError, match=r"safe\.directory"):
        sync.ensure_tree(commit)
    assert (folder / "file").exists()


def test_without_git_the_pin_is_told_by_its_files_whatever_their_line_ends(tmp_path, monkeypatch):
    folder = shutil.copytree(sync.ensure_tree(tree.pin()), tmp_path / "tree", ignore=shutil.ignore_patterns(".git"))
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("PORTKIT_CACHE", str(tmp_path))
    (script := folder / "convert_hf_to_gguf.py").write_bytes(script.read_bytes().replace(b"\n", b"\r\n"))
    assert tree.status(tree.pin(), folder).state == "clean"
    script.write_bytes(script.read_bytes() + b"#")
    assert tree.status(tree.pin(), folder).problem


@pytest.mark.sweep
def test_a_machine_with_neither_git_nor_a_compiler_converts(good, convert, tmp_path):
    shutil.copytree(ROOT / "src", tmp_path / "site/src")  # no longer a clone
    bare = {"PATH": "", "PORTKIT_CACHE": str(tmp_path / "cache"), "PYTHONPATH": str(tmp_path / "site/src")}
    done = cli("convert", good, "--no-verify", "--outtype", "q8_0", "-o", tmp_path / "m.gguf", env=bare)
    assert convert(good, outtype="q8_0").sha256 in done.stdout, done.stderr
    assert (tmp_path / "cache/llama.cpp" / tree.pin() / "conversion").is_dir()


def test_a_runtime_with_a_cut_library_is_not_built(mirror):
    (folder := build.runtime_folder("a")).mkdir()
    for name in (*build.TOOLS, "libllama.so.0"):
        (folder / name).write_text("whole")
    cache.record_sizes(*folder.iterdir())
    assert build.built_runtime("a") == folder
    os.truncate(folder / "libllama.so.0", 2)
    assert build.built_runtime("a") is None


def test_a_file_with_a_new_time_is_read_once_and_not_by_every_command(mirror):
    folder = sync.ensure_tree(commit := mirror[1][0])
    os.utime(folder / "file", (1e9, 1e9))
    assert git(folder, "diff-files", "--name-only") == "file"
    sync.ensure_tree(commit)
    assert git(folder, "diff-files", "--name-only") == ""


def test_a_tree_at_another_commit_is_refused_until_it_is_synced(mirror):
    first, second = mirror[1]
    sync.ensure_tree(second).rename(tree.location(first))
    with pytest.raises(InputError, match=f"at commit {second[:9]}"):
        sync.ensure_tree(first)
    assert (sync.sync(first) / "file").read_text() == "first"


@pytest.mark.quick
def test_only_gits_objects_are_taken_from_a_package(mirror, tmp_path):
    remote, commits = mirror
    inside = "p-1/.git/modules/vendor/llama.cpp"
    with tarfile.open(tmp_path / "p.tar.gz", "w:gz") as archive:
        archive.add(remote / ".git/objects", f"{inside}/objects")
        for name in ("config", "hooks/post-checkout", "objects/info/alternates", "objects/../../../outside"):
            (member := tarfile.TarInfo(f"{inside}/{name}")).size = 6
            archive.addfile(member, io.BytesIO(b"theirs"))
    git(tmp_path, "init", "fresh")
    sync.take_objects(tmp_path / "p.tar.gz", tmp_path / "fresh", commits[1])
    assert not any(path.is_file() and path.read_bytes() == b"theirs" for path in tmp_path.rglob("*"))
    with pytest.raises(ConversionError, match="intact"):
        sync.take_objects(tmp_path / "p.tar.gz", tmp_path / "fresh", tree.pin())


def test_a_package_with_another_hash_is_not_used(mirror, monkeypatch):
    commit, warnings = mirror[1][0], []
    monkeypatch.setitem(tree.PACKAGES, commit, ("0.3.17", "0" * 64))
    reporter = Reporter()
    reporter.warn = warnings.append
    assert (sync.ensure_tree(commit, reporter) / "file").read_text() == "first"
    assert "HASHES" in warnings[0]


def test_a_missing_compiler_is_named(mirror, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(InputError, match=r"needs a C\+\+ compiler"):
        build.build(tree.pin())


@pytest.mark.parametrize("version", [4, 5])
def test_the_recorded_states_are_the_real_ones(version, transformers_4):
    if version == 4:
        transformers_4()
    states, _ = bump.survey(tree.pin(), Reporter())
    assert {name: each.state for name, each in states.items() if each.state != "needed"} == tree.recorded_states()


@pytest.mark.sweep
def test_a_forecast_tells_needed_from_fixed_and_names_changed_functions():
    forecast = bump.forecast(BEFORE_LORA_RENAME, Reporter(), try_locks=False)
    states = {name: each.state for name, each in forecast.patches.items()}
    assert (states["nemotron_h_lora_names"], states["nvfp4_value_heads"], forecast.broken) == (
        "needed",
        "fixed upstream",
        ["dots3_indexer_rotary"],
    )
    assert "Dots3NoteModel.modify_tensors is gone" in forecast.patches["dots3_indexer_rotary"].reason  # a later class
    assert "NemotronHModel.filter_tensors" in forecast.changed_functions
    assert "gguf.SpecialVocab._set_special_token" not in forecast.changed_functions


@pytest.mark.sweep
def test_the_pin_moves_with_the_gitlink_and_not_while_a_patch_is_broken(clone, monkeypatch, run):
    sync.ensure_tree(BEFORE_NVFP4_FIX)
    monkeypatch.setattr(bump, "builtin_ports", lambda: {"gpt2": ROOT / "ported_models/gpt2"})
    refused = run("upstream", "pin", BEFORE_NVFP4_FIX, "--dry-run")
    assert refused.code == 0 and "NemotronHModel.filter_tensors is gone" in refused.out and "lock gpt2" in refused.out

    def pinned():
        return git(clone, "ls-files", "--stage", "vendor").split()[1], (
            clone / "src/portkit/upstream/pin.toml"
        ).read_text().split('"')[1]

    forecast = bump.forecast(BEFORE_NVFP4_FIX, Reporter(), try_locks=False)
    monkeypatch.setattr(bump, "forecast", lambda *_, **__: forecast)
    for module in (tree, sync, bump):
        monkeypatch.setattr(module, "clone_root", lambda: clone)
    for module in (tree, bump):
        monkeypatch.setattr(module, "PIN_FILE", clone / "src/portkit/upstream/pin.toml")
    before = pinned()
    assert run("upstream", "pin", BEFORE_NVFP4_FIX).code == 1 and pinned() == before
    assert run("upstream", "pin", BEFORE_NVFP4_FIX, "--force", "--skip-atlas").code == 0
    assert pinned() == (BEFORE_NVFP4_FIX,) * 2 == (git(clone / tree.SUBMODULE, "rev-parse", "HEAD"),) * 2


@pytest.mark.sweep
def test_installed_from_a_wheel_or_a_git_url_it_converts(clone, good, convert, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", clone],
        check=True,
        capture_output=True,
    )
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-compile", "--target"]
    subprocess.run([*pip, tmp_path / "site", f"git+file://{clone}"], check=True, capture_output=True)
    in_wheel = {name for name in zipfile.ZipFile(wheel).namelist() if name.startswith("portkit/")}
    assert in_wheel == {
        str(path.relative_to(tmp_path / "site")) for path in (tmp_path / "site/portkit").rglob("*") if path.is_file()
    }
    assert {
        "portkit/quantization/q8_0.c",
        "portkit/ported_models/gpt2/oracle.json",
        "portkit/patches/gpt2_masks.py",
    } <= in_wheel
    zipfile.ZipFile(wheel).extractall(tmp_path / "wheel")
    installed = {
        "PYTHONPATH": os.fspath(tmp_path / "wheel"),
        "PORTKIT_UPSTREAM_REMOTE": os.fspath(ROOT / tree.SUBMODULE),
    }
    assert str(ROOT) not in cli("upstream", "status", env=installed, cwd=tmp_path).stdout
    done = cli("convert", good, "--no-verify", "--outtype", "f32", env=installed, cwd=tmp_path)
    assert convert(good).sha256 in done.stdout, done.stderr
