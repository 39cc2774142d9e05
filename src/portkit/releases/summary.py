"""Builds a release's record (release.json) from its finished files and its source."""

import json
import math
import shlex
from pathlib import Path

from portkit.checkpoint import Checkpoint, kind
from portkit.checkpoint.small_files import GENERATION
from portkit.conversion.manifest import Manifest
from portkit.conversion.outtypes import IMATRIX, PROJECTOR, asks_for_calibration, is_size
from portkit.conversion.port import wrapper_files
from portkit.conversion.usage import usage
from portkit.gguf_file.header import Header
from portkit.gguf_file.model import GgufModel
from portkit.quantization.budget import Size
from portkit.releases.plan import LARGEST_FILE, label
from portkit.releases.record import Release, ReleaseEntry
from portkit.releases.resume import ReleaseState
from portkit.system.fingerprint import code_hash, hash_inputs

SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
CONTEXT, WORKING_MEMORY = 4096, 3 * 10**8
NOT_MADE = "It could not be made or proven."  # the error itself may hold local paths
USUAL_BITS = 4.9  # Q4_K_M's bits per weight


def summarise(state: ReleaseState, base_model: str | None, uploaded: Release | None = None) -> Release:
    """Return the record of the folder's current files. `uploaded` adds those that only the hub has."""
    plan, source = state.plan, state.context.source
    candidates = {each: state.manifest(each) for each in (*plan.types, *plan.other_types) if each not in state.failed}
    if stale := [label(each) for each, manifest in candidates.items() if not manifest]:
        state.context.findings.warn(
            f"{', '.join(stale)} in {plan.folder} came from another source, other options or another portkit. "
            "The card leaves that out, and nothing of it is uploaded. Add it to --types, or delete it."
        )
    manifests = {each: manifest for each, manifest in candidates.items() if manifest}
    mmproj = state.manifest(PROJECTOR) if plan.options.mmproj else None
    imatrix = state.imatrix_manifest() if any(each.imatrix_sha256 for each in manifests.values()) else None
    projector = _entry(state, PROJECTOR, mmproj, 0) if mmproj else uploaded.projector if uploaded else None
    hub_only = uploaded.files if uploaded else []
    record = Release(
        name=plan.name,
        source=state.origin,
        base_model=base_model or source.source.repo,
        card=plan.terms.fields,
        kind="",
        upstream_commit=state.context.commit,
        files=[],
        projector=projector,
        imatrix=imatrix.output if imatrix else uploaded.imatrix if uploaded else None,
        licence_files=sorted(plan.terms.files),
        failed=dict.fromkeys(state.failed, NOT_MADE),
        largest_file=plan.largest_file,
        command=_reproduce_command(state, sorted([*manifests, *(each.type for each in hub_only)]), bool(imatrix)),
        all_use_imatrix=bool(imatrix and (asks_for_calibration(plan.options) or plan.options.imatrix)),
        code=hash_inputs(code_hash(), wrapper_files(state.context.options.wrapper)),
    )
    if not manifests:
        return record
    model = GgufModel.read(plan.folder / next(iter(manifests.values())).outputs[0].file)
    context = min(CONTEXT, model.header.setting("context_length") or CONTEXT)
    overhead = WORKING_MEMORY + context * _kv_bytes_per_token(model.header) + (projector.size if projector else 0)
    files = [*(_entry(state, *each, overhead) for each in manifests.items()), *hub_only]
    files.sort(key=lambda each: (-each.size, each.type))
    default = min(files, key=lambda each: (each.type != "q4_k_m", abs(8 * each.size - USUAL_BITS * plan.parameters)))
    how = usage(
        source, model.tensors, Path(default.outputs[0].file), Path(projector.outputs[0].file) if projector else None
    )
    generates = kind.kind_of(source, model.tensors) == kind.GENERATION
    return record.model_copy(
        update=dict(
            kind=how.kind,
            runs_in_ollama=kind.kind_of(source, model.tensors) in (kind.GENERATION, kind.EMBEDDING),
            files=files,
            recommended=default.type,
            context=context,
            run=how.command,
            notes=[f"{title.capitalize()}: {text}" for title, text in how.notes[1:-1]],
            stops=_stop_tokens(source, model.header) if generates else [],
            sampling=_sampling(source) if generates else {},
        )
    )


def _entry(state: ReleaseState, outtype: str, manifest: Manifest, overhead: int) -> ReleaseEntry:
    size, name = sum(each.size for each in manifest.outputs), state.plan.manifest(outtype).name
    facts = {"outputs": manifest.outputs, "size": size, "memory": size + overhead, "checks": manifest.checks}
    facts |= {"rounding": manifest.rounding.method} if manifest.rounding else {}
    return ReleaseEntry.model_validate({"type": outtype, "manifest": name, **facts, **manifest.quality})


def _kv_bytes_per_token(header: Header) -> int:
    """Return the KV cache's bytes per token, assuming that every layer attends to every token."""

    def setting(key: str) -> int:
        return int(max(value) if isinstance(value := header.setting(key), list) else value or 0)

    heads = setting("attention.head_count")
    width = setting("embedding_length") // heads if heads else 0
    kv_width = (setting("attention.key_length") or width) + (setting("attention.value_length") or width)
    return 2 * header.layers * (setting("attention.head_count_kv") or heads) * kv_width


def _stop_tokens(source: Checkpoint, header: Header) -> list[str]:
    """Return the stop tokens, but only those whose vocabulary entry is the text that they print as."""
    pieces, kinds = (header.metadata.get(f"tokenizer.ggml.{key}", []) for key in ("tokens", "token_type"))
    ids = [*(source.vocabulary.stops if source.vocabulary else ()), header.metadata.get("tokenizer.ggml.eos_token_id")]
    return [pieces[i] for i in dict.fromkeys(ids) if i is not None and i < len(kinds) and kinds[i] in (2, 3, 4)]


def _sampling(source: Checkpoint) -> dict[str, int | float]:
    config = json.loads(source.texts.get(GENERATION, "{}"))
    sampling = {
        key: config[key] for key in SAMPLING if type(config.get(key)) in (int, float) and math.isfinite(config[key])
    }
    return sampling | ({"temperature": 0} if config.get("do_sample") is False else {})


def _reproduce_command(state: ReleaseState, types: list[str], has_imatrix: bool) -> str:
    plan, options = state.plan, state.plan.options
    source, port = plan.target.source, plan.target.port
    origin = source.repo or f"./{plan.name}"
    words = ["portkit", "release", *([port.name, "--source", origin] if port else [origin])]
    given = has_imatrix and (asks_for_calibration(options) or options.imatrix)
    runs_text = options.uses_gptq or any(map(is_size, types))
    largest = None if plan.largest_file == Size.parse(LARGEST_FILE).in_bytes(0) else plan.largest_file
    flags = [
        ("--source-revision", source.revision),
        ("--subfolder", source.subfolder),
        ("--types", ",".join(types)),
        ("--imatrix", given and plan.path(IMATRIX).name),
        ("--calibration", "CALIBRATION_FILE" if options.calibration and runs_text else None),
        ("--calibration-tokens", runs_text and options.calibration_tokens),
        ("--rounding", options.rounding),
        ("--model-name", options.model_name),
        ("--architecture", options.architecture),
        ("--pre-tokenizer", options.pre_tokenizer),
        ("--max-kl", options.max_kl),
        ("--split-max-size", largest),
        *(("--skip-check", each) for each in options.skip_checks),
    ]
    words += [word for flag, value in flags if value for word in (flag, str(value))]
    words += ["--trust-remote-code"] * options.trust_remote_code + ["--no-mmproj"] * (not options.mmproj)
    words += ["--no-verify"] * (not options.verify)
    return shlex.join([*words, "--outdir", f"{plan.name}-GGUF"])
