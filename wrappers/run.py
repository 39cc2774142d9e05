"""Runs one of llama.cpp's converter scripts in a worker, with the patches installed and the checks around it."""

import contextlib
import io
import logging
import runpy
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch

from portkit.checkpoint.validation.structure import why_no_tensors
from portkit.checkpoint.validation.weight_values import check_zeros
from portkit.checks import Findings
from portkit.errors import InputError, PortkitError
from portkit.gguf_file.header import parse_header
from portkit.gguf_file.scan import Scan
from portkit.patching import Metadata, Original, hooked
from portkit.patching.registry import all_patches
from portkit.patching.session import Session
from portkit.patching.state import installed
from portkit.reference.adapter_fit import check_fit
from portkit.reference.shapes import check_shapes
from portkit.system.files import links_folder
from portkit.system.machine import lower_thread_priority, require_disk
from portkit.system.private_apis import replaced
from portkit.system.worker import server
from portkit.system.workspace import workspace
from portkit.upstream.flags import PARTS
from portkit.wrappers import failures, vendor
from portkit.wrappers.any_order import UnwrittenModel
from portkit.wrappers.job import PART, ConverterJob, ConverterResult, PlannedFile, PlannedTensor
from portkit.wrappers.leftovers import Ledger, check_leftovers
from portkit.wrappers.lossless_model import Unrounded
from portkit.wrappers.plan import check_finite_metadata, check_plan, check_targets
from portkit.wrappers.quantizer_options import check_imatrix, check_patterns
from portkit.wrappers.quantizing import QuantizedOutput
from portkit.wrappers.serving import serve_tensors
from portkit.wrappers.sink import Sink, place_tensors
from portkit.wrappers.tee import Tee
from portkit.wrappers.ternary import TernaryCheck


class _Done(BaseException):
    """Raised to end a run that stores nothing."""


class _Log(io.TextIOBase):
    def __init__(self) -> None:
        self.lines: list[str] = []

    def write(self, text: str) -> int:
        for line in text.splitlines():
            if line.strip() and not line.startswith(("Writing:", "Shard (", "Loading weights")):
                self.lines.append(line)
                server.send("log", line)
        return len(text)


class _Observer:
    """The hooks on upstream's writer, which check the plan before anything is written and then redirect the output."""

    def __init__(self, job: ConverterJob, session: Session) -> None:
        self.job, self.session = job, session
        self.model: Any = None
        self.ledger = Ledger(session.upstream)
        self.plan: tuple[PlannedFile, ...] = ()
        self.tee, self.sinks = Tee(partial(server.send, "wrote")), list[Sink]()
        self.held_back: list[Path] = []  # the files whose headers upstream is writing to memory
        self.unrounded, self.consumed = Unrounded(), None
        self.scans: list[Scan] = []  # of the files that were written without a sink

    def keep_model(self, original: Original, model: Any, *args: Any, **kwargs: Any) -> None:
        self.model = self.model or model
        original(*args, **kwargs)
        if not self.job.stores:
            model.gguf_writer.use_temp_file = False
        if self.job.miniature:
            model.set_vocab = partial(_set_placeholder_vocab, model)

    def name_as_unfinished(self, original: Original, writer: Any, path: Path) -> list[Path]:
        return [name.with_name(name.name + PART) for name in original(path)]

    def open_output(self, original: Original, writer: Any, path: Path | None = None) -> None:
        if writer.fout:  # upstream allows a second call
            original(path)
            return
        job, findings = self.job, self.session.findings
        check_finite_metadata(writer, findings)
        if job.checkpoint.adapter:
            check_targets(writer, job.adapted, findings)
        elif not self.plan and job.stores:
            check_plan(self.model, writer, job.checkpoint, job.flags.first(*PARTS), findings)
        matrices = [name for shard in writer.tensors for name, info in shard.items() if len(info.shape) > 1]
        if not self.plan and job.stores:
            check_patterns(matrices, job.options.tensor_types, findings)
        if job.options.imatrix and job.checked and not self.plan and not job.flags.first(*PARTS):
            check_imatrix(
                matrices, Metadata(writer).get("{arch}.nextn_predict_layers", 0), job.options.imatrix, findings
            )
        plan = tuple(
            PlannedFile(
                name,
                tuple(
                    PlannedTensor(key, info.dtype.name, tuple(info.shape), info.nbytes) for key, info in shard.items()
                ),
                0 if number else _arrays_size(writer),
            )
            for number, (name, shard) in enumerate(
                zip(writer.format_shard_names(path or writer.path), writer.tensors, strict=True)
            )
        )
        self.ledger.take(*(info.tensor for shard in writer.tensors for info in shard.values()))
        self.plan += plan  # a few models write companion files
        findings.raise_problems()
        if job.plan_only:
            raise _Done
        if job.stores and not job.quantizing:
            require_disk(plan[0].path.parent.parent, job.disk_needed(plan))
        with replaced(sys.modules[type(writer).__module__], "open", lambda name, _: Path(name)):
            original(path)  # with the real `open`, it would hold every shard open
        if job.quantizing or job.consumer:
            self.held_back, writer.fout = writer.fout, [io.BytesIO() for _ in plan]
        else:
            writer.fout = list(map(self._sink, writer.fout))
            server.send("planned", sum(file.size() for file in plan))

    def _sink(self, path: Path) -> Sink:
        self.sinks.append(Sink(path, self.tee, self.job.final))
        return self.sinks[-1]

    def end_headers(self, original: Original, writer: Any) -> None:
        original()
        if not self.held_back:
            place_tensors(writer, writer.fout)
            self.job.check_sizes(self.plan[-len(writer.fout) :], [each.tensors.stop for each in writer.fout])

    def write_tensors(self, original: Original, writer: Any, **options: Any) -> None:
        if not self.held_back:
            original(**options)
            return
        writer.write_ti_data_to_file()
        job, headers, folder = self.job, [each.getvalue() for each in writer.fout], self.held_back[0].parent
        consumes = job.consumer and not self.unrounded.planned  # a companion file is not the model
        lossless = self.unrounded.model(writer, headers, Path(tempfile.gettempdir())) if consumes else None
        if job.consumer and lossless and not job.stores:
            self.consumed = job.consumer(lossless, None)
            raise _Done
        output = QuantizedOutput.planned(job, headers) if job.quantizing else None
        parsed = output.headers if output else [parse_header(io.BytesIO(each).read, "The output") for each in headers]
        job.check_sizes(self.plan[-len(headers) :], sizes := [header.padded_end for header in parsed])
        require_disk(folder.parent, sum(sizes))
        server.send("planned", sum(sizes))
        if output and not lossless and not job.checkpoint.streamed:  # a stream is best read in the source's order
            for number, (path, shard) in enumerate(zip(self.held_back, writer.tensors, strict=True)):
                output.write(number, shard, self._sink(path))
            return
        planned = {tensor.name: tensor for header in parsed for tensor in header.tensors}
        writers = {
            name: partial(output.write_tensor, planned[name], info) if output else partial(_write_as_it_is, info)
            for shard in writer.tensors
            for name, info in shard.items()
        }
        headers = list(map(output.header_bytes, range(len(headers)))) if output else headers
        shards = dict(zip(self.held_back, zip(headers, parsed, strict=True), strict=True))
        with workspace(links_folder(folder)) as links:
            model = UnwrittenModel.create(shards, writers, links, partial(server.send, "wrote"))
            if job.consumer and lossless:
                self.consumed = job.consumer(lossless, model)
            self.scans += model.finish()


def _write_as_it_is(info: Any, file: Any) -> None:
    info.tensor.tofile(file)
    info.tensor = None


def _set_placeholder_vocab(model: Any) -> None:
    metadata = Metadata(model.gguf_writer)
    metadata["tokenizer.ggml.model"] = "none"
    if metadata.shape("token_types.weight") or "bert" in metadata.architecture:
        metadata["tokenizer.ggml.token_type_count"] = model.hparams.get("type_vocab_size", 1)
    metadata["{arch}.vocab_size"] = int((metadata.shape("token_embd.weight") or [0])[0])


def _arrays_size(writer: Any) -> int:
    """Estimate the bytes of the metadata's arrays. They hold the vocabulary, which is nearly all of a header."""
    items = (item for entry in writer.kv_data[0].values() if isinstance(entry.value, list) for item in entry.value)
    texts = (item.encode(errors="replace") if isinstance(item, str) else item for item in items)
    return sum(8 + len(text) if isinstance(text, bytes) else 4 for text in texts)


def _watch_opened_files(job: ConverterJob) -> set[str]:
    """Return a set that gets the name of each of the checkpoint's files that this process opens from now on."""
    files = job.checkpoint.files
    names = {str(path): name for name, original in files.items() for path in (original, job.folder / name)}
    opened = set[str]()

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and (name := names.get(str(arguments[0]))):
            opened.add(name)

    sys.addaudithook(note)
    return opened


def convert(job: ConverterJob) -> ConverterResult:
    opened = _watch_opened_files(job)
    upstream, checkpoint, options, log = vendor.loaded[0], job.checkpoint, job.options, _Log()
    findings = Findings(options.skip_checks, server.Relay(), partial(server.send, "check"))
    session = Session(upstream, checkpoint, job.folder, findings, options.pre_tokenizer, options.trust_remote_code)
    logging.basicConfig(stream=log, level=logging.DEBUG if "verbose" in job.flags else logging.INFO)
    warnings.simplefilter("ignore")  # numpy warns about tiny blocks that quantize correctly to zero
    torch.set_num_threads(1)  # the output must not depend on the number of threads
    tempfile.tempdir = str(job.folder.parent)  # removed by the caller, however this process ends
    with contextlib.redirect_stdout(log), contextlib.redirect_stderr(log), _checking_source(job, session):
        observer = _Observer(job, session)
        if "remote" in job.flags:  # upstream would fetch the small files again, and bypass the staged copies
            upstream["huggingface_hub"].snapshot_download = lambda *_, **__: job.folder
        patches = all_patches(options.wrapper)
        writer = upstream["gguf.GGUFWriter"]
        with (
            serve_tensors(checkpoint, job.folder, upstream),
            observer.ledger.kept(),
            installed([patches[name] for name in job.patches], session, patches),
            hooked(upstream["ModelBase"], "__init__", observer.keep_model),
            hooked(writer, "format_shard_names", observer.name_as_unfinished),
            hooked(writer, "open_output_file", observer.open_output),
            hooked(writer, "write_ti_data_to_file", observer.end_headers),
            hooked(writer, "write_tensors_to_file", observer.write_tensors),
            hooked(upstream["gguf.quants"], "quantize", TernaryCheck(findings)),
            observer.unrounded.recording(upstream) if job.consumer else contextlib.nullcontext(),
        ):
            try:
                _run_script(job)
            except _Done:
                pass
            except PortkitError:
                raise
            except (Exception, SystemExit) as error:
                if not isinstance(error, SystemExit) or error.code:
                    findings.raise_problems()
                    raise failures.explain(error, job, session, log.lines) from error
        written = bool(observer.sinks or observer.scans)
        for remote in checkpoint.streamed.values() if written and "mmproj" not in job.flags else ():
            remote.sha256()  # here, most of it has been hashed already
        if job.checked and written and not checkpoint.adapter:
            check_leftovers(observer.ledger, job, findings)
            findings.raise_problems()
    fired = tuple(name for name in job.patches if session.calls[name] > 0)
    return ConverterResult(
        observer.plan,
        (*observer.scans, *(sink.scan() for sink in observer.sinks)),
        fired,
        tuple(log.lines) if not observer.plan else (),
        tuple(sorted(opened)),
        observer.consumed,
    )


def _checking_source(job: ConverterJob, session: Session) -> contextlib.AbstractContextManager[None]:
    """Return a context that checks the source in parallel, since transformers' models take seconds to import."""
    if not job.checked:
        return contextlib.nullcontext()
    if job.plan_only:  # a dry run continues after a problem, to report them all at once
        _check_source(job, session)
        return contextlib.nullcontext()

    def check() -> None:
        lower_thread_priority()
        _check_source(job, session)
        session.findings.raise_problems()

    return server.run_in_parallel(check)


def _check_source(job: ConverterJob, session: Session) -> None:
    checkpoint, findings = job.checkpoint, session.findings
    if checkpoint.unrecognised:
        guess = getattr(session.upstream["ModelBase"], "load_hparams_guess", None)
        if not guess or guess(job.folder) is None:
            raise InputError(checkpoint.unrecognised)
        findings.not_run(why_no_tensors(checkpoint), "shapes")
    elif checkpoint.adapter:
        check_fit(checkpoint, findings)
    else:
        check_shapes(checkpoint.original or checkpoint, findings, towers="mmproj" in job.flags)
        if not checkpoint.headers_only and not checkpoint.streamed:  # the hash will show an unfinished download
            check_zeros(checkpoint, findings)


def _run_script(job: ConverterJob) -> None:
    script = vendor.script(bool(job.checkpoint.adapter))
    sys.argv = [str(script), *job.arguments]
    if job.checkpoint.adapter:
        runpy.run_path(str(script), run_name="__main__")  # it has no main()
    else:
        sys.modules[vendor.SCRIPT].main()
