"""Builds a release's record (release.json) from its finished files and its source."""

import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from portkit.atlas.miniature_check import probing_runtime
from portkit.checkpoint import Checkpoint, kind
from portkit.checkpoint.privacy import is_hub_id
from portkit.conversion.manifest import Manifest
from portkit.conversion.outtypes import IMATRIX, PROJECTOR, asks_for_calibration, is_size
from portkit.conversion.port import wrapper_files
from portkit.errors import ConversionError
from portkit.gguf_file.model import GgufModel
from portkit.inference import ollama
from portkit.inference.memory import Memory, measure_memory, typical_contexts
from portkit.inference.programs import choose_command, usual_context
from portkit.inference.usage import Usage, usage
from portkit.quantization.budget import Size
from portkit.releases.plan import LARGEST_FILE, label
from portkit.releases.record import Release, ReleaseEntry
from portkit.releases.resume import ReleaseState
from portkit.runtime.engine import Unsupported
from portkit.system.fingerprint import code_hash, hash_inputs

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
    projector = _entry(state, PROJECTOR, mmproj) if mmproj else uploaded.projector if uploaded else None
    hub_only = uploaded.files if uploaded else []
    repo, branch = plan.destination or ((plan.earlier.repo, plan.earlier.branch) if plan.earlier else (None, None))
    record = Release(
        name=plan.name,
        source=state.origin,
        adapter=state.origins[1] if state.origins[1:] else None,
        base_model=base_model or source.source.repo or _stated_base(state),
        base_license=plan.terms.of_source,
        repo=repo,
        branch=branch,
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
    models = {each: GgufModel.read(plan.folder / manifest.outputs[0].file) for each, manifest in manifests.items()}
    files = [_model_entry(state, each, manifests[each], model, projector) for each, model in models.items()]
    files = sorted([*files, *hub_only], key=lambda each: (-each.size, each.type))
    default = min(files, key=lambda each: (each.type != "q4_k_m", abs(8 * each.size - USUAL_BITS * plan.parameters)))
    running = _how_to_run(state.context.checkpoint, next(iter(models.values())), default, projector)
    return record.model_copy(update={"files": files, "recommended": default.type, **running})


def _stated_base(state: ReleaseState) -> str | None:
    """Return the hub id that a merged adapter gives for its base, if the base itself was read from a folder."""
    adapter = state.context.adapter_to_merge
    name = str(adapter and adapter.config.get("base_model_name_or_path"))
    return name if adapter and "/" in name and is_hub_id(name, adapter.source) else None


def _how_to_run(
    checkpoint: Checkpoint, model: GgufModel, default: ReleaseEntry, projector: ReleaseEntry | None
) -> dict[str, Any]:
    """Return the record's fields that say how to run the model."""
    file, model_kind = Path(default.outputs[0].file), kind.kind_of(checkpoint, model.tensors)
    how = usage(checkpoint, model, file, Path(projector.outputs[0].file) if projector else None)
    how = how or Usage(model_kind, "", "")
    prompt, generates = ollama.prompt_format(checkpoint, model), model_kind == kind.GENERATION
    not_in_ollama = ollama.why_not_in_ollama(checkpoint, model, prompt)
    serves = how.command and model_kind != kind.ENCODER_DECODER
    return dict(
        kind=how.kind,
        parameters=model.parameters,
        trained_context=model.header.setting("context_length") or 0,
        context=usual_context(model),
        run=how.command,
        serve=choose_command(model, file, serve=True).words()[2:] if serves else [],
        notes=[f"{title.capitalize()}: {text}" for title, text in how.notes],
        prompt_format=prompt.example,
        stops=ollama.stop_strings(checkpoint, model.header) if generates else [],
        sampling=ollama.sampling(checkpoint) if generates else {},
        runs_in_ollama=not not_in_ollama,
        ollama_template=prompt.go_template,
        ollama_limit=not_in_ollama or " ".join(prompt.limits) or None,
    )


def _entry(state: ReleaseState, outtype: str, manifest: Manifest) -> ReleaseEntry:
    size, name = sum(each.size for each in manifest.outputs), state.plan.manifest(outtype).name
    facts = {"outputs": manifest.outputs, "size": size, "memory": size, "checks": manifest.checks}
    facts |= {"rounding": manifest.rounding and manifest.rounding.method, "uses_imatrix": bool(manifest.imatrix_sha256)}
    return ReleaseEntry.model_validate({"type": outtype, "manifest": name, **facts, **manifest.quality})


def _model_entry(
    state: ReleaseState, outtype: str, manifest: Manifest, model: GgufModel, projector: ReleaseEntry | None
) -> ReleaseEntry:
    entry, memory = _entry(state, outtype, manifest), list[Memory]()
    with suppress(Unsupported, ConversionError):  # with --no-verify, there may be no runtime, or it may not load
        memory = measure_memory(probing_runtime(state.context), model, typical_contexts(model))
    facts = {"memory": (memory[0].total if memory else entry.size) + (projector.size if projector else 0)}
    bits = round(8 * model.weight_bytes / model.parameters, 2)
    return entry.model_copy(update={**facts, "memory_by_context": memory, "bits_per_weight": bits})


def _reproduce_command(state: ReleaseState, types: list[str], has_imatrix: bool) -> str:
    plan, options = state.plan, state.plan.options
    source, port = plan.target.source, plan.target.port
    merged = plan.target.merged
    named = merged or source
    origin = named.repo or f"./{plan.name}"
    words = ["portkit", "release", *([port.name, "--source", origin] if port else [origin])]
    given = has_imatrix and (asks_for_calibration(options) or options.imatrix or plan.calibrates)
    runs_text = options.uses_gptq or any(map(is_size, types))
    largest = None if plan.largest_file == Size.parse(LARGEST_FILE).in_bytes(0) else plan.largest_file
    flags = [
        ("--source-revision", named.revision),
        ("--subfolder", named.subfolder),
        ("--base", merged and (source.repo or "BASE_FOLDER")),
        ("--base-revision", merged and source.revision),
        ("--base-subfolder", merged and source.subfolder),
        ("--types", ",".join(types)),
        ("--imatrix", given and plan.path(IMATRIX).name),
        ("--calibration", "CALIBRATION_FILE" if options.calibration and runs_text else None),
        ("--calibration-tokens", runs_text and options.calibration_tokens),
        ("--rounding", options.rounding),
        ("--model-name", options.model_name or (merged and merged.repo and plan.target.title)),
        ("--license", options.license),
        ("--chat-template", options.chat_template and "CHAT_TEMPLATE_FILE"),
        *(("--stop-token", each) for each in options.stop_tokens),
        ("--architecture", options.architecture),
        ("--pre-tokenizer", options.pre_tokenizer),
        ("--max-kl", options.max_kl),
        ("--split-max-size", largest),
        *(("--skip-check", each) for each in options.skip_checks),
    ]
    words += [word for flag, value in flags if value for word in (flag, str(value))]
    words += ["--trust-remote-code"] * options.trust_remote_code + ["--no-mmproj"] * (not options.mmproj)
    words += ["--no-verify"] * (not options.verify) + ["--no-calibration"] * (not given and not plan.calibrates)
    return shlex.join([*words, "--outdir", f"{plan.name}-GGUF"])
