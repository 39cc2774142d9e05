import hashlib
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

import portkit
from portkit.checkpoint.source import open_source
from portkit.conversion import source_files
from portkit.system import hashes
from portkit.upstream import tree
from tests.inputs import reported
from tests.support import (
    ROOT,
    SMOL,
    cli,
    edit_json,
    gguf_py,
    mean_kl,
    metadata,
    published,
    reference,
    tensor_bytes,
)

SPLIT = ["--split-max-tensors", "8"]


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.mark.sweep
def test_the_wrapper_and_the_command_write_the_same_bytes_anywhere(good, convert, tmp_path):
    elsewhere = shutil.copytree(good, tmp_path / "Other-7B-Instruct v2")
    wrapper, output = ROOT / "ported_models/smollm2_135m_instruct/convert_wrapper.py", tmp_path / "w.gguf"
    strange = {"PYTHONHASHSEED": "7", "OMP_NUM_THREADS": "5", "LC_ALL": "C", "TZ": "Asia/Tokyo"}
    command = [
        "env",
        *map("=".join, strange.items()),
        sys.executable,
        wrapper,
        elsewhere,
        "--outtype",
        "q8_0",
        "--outfile",
        output,
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    result = convert("smollm2_135m_instruct", source=good, outtype="q8_0")
    assert (
        result.sha256
        == sha256(output)
        == json.loads(Path(f"{output}.manifest.json").read_text())["outputs"][0]["sha256"]
    )
    assert (
        all(words in done.stdout for words in (str(output), result.sha256, "fast_write"))
        and "/s, 0:00 left" in done.stderr
    )
    assert convert(elsewhere).sha256 == convert(good).sha256


def test_upstreams_tree_and_the_source_stay_untouched(llama, convert):
    before = {path: path.read_bytes() for path in llama.iterdir()}
    convert(llama)
    assert {path: path.read_bytes() for path in llama.iterdir()} == before
    assert tree.git(tree.location(tree.pin())).status("--porcelain", "--ignored") == ""
    assert not any(name.startswith(("conversion", "convert_hf")) for name in sys.modules)


def test_split_output(good, convert, tmp_path):
    result = convert(good, outfile=tmp_path / "out/m.gguf", upstream_args=SPLIT)
    names = [f"m-0000{i}-of-00003.gguf" for i in (1, 2, 3)]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [*names, "m.gguf.manifest.json"]
    assert [each.sha256 for each in result.manifest.outputs] == list(map(sha256, result.files))
    assert mean_kl(result.path, reference(good)) <= 1e-4


@pytest.mark.parametrize(
    ("given", "written"),
    [("out/", "llama-BF16.gguf"), ("out/m-{ftype}.gguf", "m-bf16.gguf"), ("out/-a {b}.gguf", "-a {b}.gguf")],
)
def test_output_names(given, written, llama, tmp_path):
    result = portkit.convert(llama, outfile=f"{tmp_path}/{given}", model_name="--x $(y)", verify=False)
    assert result.path == tmp_path / "out" / written and metadata(result.path)["general.name"] == "--x $(y)"


def test_upstreams_flags(good, convert, tmp_path):
    assert "tensors" in convert(good, upstream_args=["--dry-run"]).printed[0] and not list(tmp_path.glob("out/*"))
    assert tensor_bytes(convert(good, upstream_args=["--vocab-only"]).path) == {}
    assert convert(good, upstream_args=["--outf", str(tmp_path / "theirs.gguf")]).path == tmp_path / "theirs.gguf"
    with pytest.raises(portkit.InputError, match="--nonsense"):
        convert(good, upstream_args=["--nonsense"])


@pytest.mark.quick
@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "link.gguf"])
def test_an_output_that_is_an_input_is_refused(name, llama, convert, tmp_path):
    (tmp_path / "link.gguf").hardlink_to(llama / "model.safetensors")
    with pytest.raises(portkit.InputError, match="one of the inputs"):
        convert(llama, outfile=(tmp_path if name == "link.gguf" else llama) / name)


def test_too_little_disk_is_reported_before_writing(tmp_path):
    with pytest.raises(portkit.ConversionError, match="Too little disk space"):
        portkit.system.machine.require_disk(tmp_path, 2**62)
    folder = reported.save(tmp_path / "model", reported.tiny())
    edit_json(folder / "config.json", intermediate_size=(width := 2**31))
    header, end = {}, 0  # a sparse file of 1.6 TB, which would be twice that as f32
    for name, tensor in reported.load_file(folder / "model.safetensors").items():
        shape = [width if ".mlp." in name and side == 128 else side for side in tensor.shape]
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * int(np.prod(shape))]}
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text := json.dumps(header).encode()).to_bytes(8, "little") + text)
        for entry in header.values():
            file.seek(8 + len(text) + entry["data_offsets"][0])
            file.write(b"\x80\x3f")
        file.truncate(8 + len(text) + end)
    with pytest.raises(portkit.ConversionError, match=r"Too little disk space: this needs 3,298\.5 GB"):
        portkit.convert(folder, outtype="f32", outfile=tmp_path / "out/m.gguf")
    assert not list(tmp_path.glob("out/*"))


def test_a_disk_that_fills_leaves_the_older_file(good, tmp_path):
    (output := tmp_path / "m.gguf").write_bytes(b"older")
    command = [sys.executable, "-m", "portkit", "convert", good, "--no-verify", "--outtype", "f32", "--outfile", output]
    done = subprocess.run(
        command,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (400_000,) * 2),
    )
    assert done.returncode == 1 and "disk space" in done.stderr and "Traceback" not in done.stderr
    assert list(tmp_path.iterdir()) == [output] and output.read_bytes() == b"older"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.sweep
def test_a_kill_leaves_the_older_file_and_nothing_that_looks_finished(number, good, convert, tmp_path):
    (output := tmp_path / "m.gguf").write_bytes(b"older")
    command = [
        sys.executable,
        "-m",
        "portkit",
        "convert",
        published(SMOL),
        "--no-verify",
        "--outtype",
        "f32",
        "--outfile",
        output,
    ]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        while not list(tmp_path.glob("*/*.part")):
            assert process.poll() is None
            time.sleep(0.01)
        workers = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        assert "Traceback" not in process.communicate()[1] and process.returncode in (130, -signal.SIGKILL)
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(workers, 3)[1])
    assert list(tmp_path.rglob("*.gguf")) == [output] and output.read_bytes() == b"older"
    convert(good, outfile=output)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.gguf", "m.gguf.manifest.json"]


def test_a_refusal_that_comes_after_the_writing_leaves_the_older_file(llama, tmp_path):
    """In a new process, upstream has written a tiny model before the shapes have been checked."""
    (output := tmp_path / "out/m.gguf").parent.mkdir()
    output.write_bytes(b"older")
    edit_json(llama / "config.json", intermediate_size=256)
    done = cli("convert", llama, "--outfile", output)
    assert done.returncode == 2 and "intermediate_size = 256" in done.stderr and "100%" not in done.stderr
    assert list(output.parent.iterdir()) == [output] and output.read_bytes() == b"older"


@pytest.mark.sweep
def test_two_runs_to_one_path_leave_one_whole_result(good, convert, tmp_path):
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda kind: convert(good, outtype=kind, outfile=tmp_path / "m.gguf"), ["f32", "f16"]))
    assert json.loads(results[0].manifest_path.read_text())["outputs"][0]["sha256"] == sha256(tmp_path / "m.gguf")


@pytest.fixture
def wide(tmp_path):
    """Rows of 256, which K-quants need."""
    return reported.save(
        tmp_path / "wide",
        reported.tiny(hidden_size=256, intermediate_size=256, head_dim=64, initializer_range=0.03).bfloat16(),
    )


@pytest.mark.parametrize("outtype", ["q8_0", "q6_k", "q4_k_m"])
def test_inspect_foresees_the_size_when_rows_do_not_fill_the_blocks(outtype, good, convert):
    foreseen, written = portkit.inspect(good).output_bytes[outtype], convert(good, outtype=outtype).size
    assert foreseen == pytest.approx(written, rel=0.08)


def test_split_quantized_output(wide, convert):
    result = convert(wide, outtype="q4_k_m", upstream_args=SPLIT)
    assert len(result.files) == 3 and mean_kl(result.path, reference(wide)) <= 0.05


def test_an_imatrix_counts_but_its_path_does_not(wide, convert, tmp_path):
    writer = gguf_py().GGUFWriter(tmp_path / "a.imatrix", "imatrix")
    writer.add_array("imatrix.datasets", ["text"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 128)
    writer.add_tensor("blk.0.ffn_up.weight.in_sum2", np.geomspace(1e-3, 1e3, 256, dtype=np.float32)[None])
    writer.add_tensor("blk.0.ffn_up.weight.counts", np.ones((1, 1), np.float32))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    guided = convert(wide, outtype="q4_k_m", imatrix=tmp_path / "a.imatrix")
    assert (
        guided.sha256
        == convert(wide, outtype="q4_k_m", imatrix=shutil.copy(tmp_path / "a.imatrix", tmp_path / "b.gguf")).sha256
    )
    plain = convert(wide, outtype="q4_k_m")
    assert tensor_bytes(guided.path)["blk.0.ffn_up.weight"] != tensor_bytes(plain.path)["blk.0.ffn_up.weight"]


def test_quantizing_again_warns(case, convert):
    assert "already quantized" in convert(case("gptq_int4") / "model", outtype="q4_0").warnings[0]


def test_an_adapter_that_is_saved_again_during_the_merge_fails_the_conversion(case, convert):
    folder = case("lora_ok")

    class Trainer(portkit.Reporter):
        def step(self, text):
            if text.startswith("Merging"):
                edit_json(folder / "adapter/adapter_config.json", lora_alpha=1)

    with pytest.raises(portkit.ConversionError, match=r"adapter_config\.json changed"):
        convert(folder / "base", merge_lora=folder / "adapter", reporter=Trainer())


@pytest.mark.parametrize(("mode", "verify"), [("ab", False), ("r+b", True)])
def test_a_file_that_is_not_what_was_written_is_not_published(mode, verify, good, convert, tmp_path):
    class FaultyDisk(portkit.Reporter):
        def step(self, text):
            if text == "Hashing the source":
                with (part := next(tmp_path.glob("out/*/*.part"))).open(mode) as file:
                    file.seek(part.read_bytes().index(b"general.name") + 24)
                    file.write(b"#")

    with pytest.raises(portkit.ConversionError, match="is not what was written"):
        convert(good, reporter=FaultyDisk(), verify=verify)
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.quick
def test_source_files_of_any_sizes_get_their_own_hashes(tmp_path):
    files = {str(size): tmp_path / str(size) for size in (0, 999, 1000, 2**19, 2**20 + 1, 3_000_000)}
    for name, path in files.items():
        path.write_bytes(np.random.default_rng(0).bytes(int(name)))
    with (pending := source_files.SourceFiles(open_source(tmp_path), files)).hashing():
        assert pending.origin().files == {name: sha256(path) for name, path in files.items()}


def test_a_remembered_hash_is_dropped_when_the_file_changes_even_at_the_same_size_and_time(llama, convert, monkeypatch):
    monkeypatch.setattr(hashes, "CACHED_FROM", 0)
    monkeypatch.setattr(hashes, "SETTLED_NS", 0)
    weights = llama / "model.safetensors"
    before, real = weights.stat(), hashes.read_chunks
    assert convert(llama).manifest.source.files[weights.name] == sha256(weights)
    with monkeypatch.context() as unreadable:
        unreadable.setattr(hashes, "_hashed_in_this_process", {})
        unreadable.setattr(
            hashes, "read_chunks", lambda path: pytest.fail("read again") if path == weights else real(path)
        )
        assert convert(llama).manifest.source.files[weights.name] == sha256(weights)
    weights.write_bytes(weights.read_bytes()[:-2] + b"\0\0")
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert convert(llama).manifest.source.files[weights.name] == sha256(weights)
