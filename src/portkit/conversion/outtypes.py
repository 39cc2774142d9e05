"""Lists the output types, says whether the converter or the quantizer writes each, and checks related options."""

import re
from dataclasses import replace
from pathlib import Path

from portkit.errors import InputError
from portkit.events import Reporter
from portkit.gguf_file.imatrix import ImatrixFile
from portkit.gguf_file.types import known_types
from portkit.options import Options
from portkit.quantization.budget import SIZE, Size
from portkit.upstream.flags import PARTS, UpstreamFlags
from portkit.upstream.sync import ensure_tree
from portkit.upstream.tree import pin

CONVERTER_TYPES = ("auto", "f32", "f16", "bf16", "q8_0", "tq1_0", "tq2_0")
ADAPTER_TYPES = ("f32", "f16", "bf16", "q8_0", "auto")
PROJECTOR, IMATRIX = "mmproj", "imatrix"  # outputs that aren't models, but are named in place of a type
COPY = "copy"  # a GGUF's own types, for splitting or joining it
GOAL = re.compile(r".*_ram|kl\d.*")  # what stands for the type with --fit-memory and --fit-kl
LEAST_KL, MOST_KL = 1e-6, 3
NEED_IMATRIX = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq2_m", "iq3_xxs", "iq3_xs", "q2_k_s")


def quantizer_types(tree: Path) -> list[str]:
    source = (tree / "tools/quantize/quantize.cpp").read_text(encoding="utf-8")
    names = (name.lower() for name in re.findall(r'\{ "(\w+)", *LLAMA_FTYPE_', source))
    return [name for name in names if name not in (*CONVERTER_TYPES, "copy")]


def is_size(outtype: str) -> bool:
    """Return whether the output type is a --fit size, which asks for the best file that is no larger."""
    return bool((match := SIZE.fullmatch(outtype)) and match[2])


def is_fitted(outtype: str) -> bool:
    """Return whether a search chooses each tensor's type."""
    return is_size(outtype) or bool(GOAL.fullmatch(outtype))


def memory_size(size: str | int, flag: str) -> int:
    if not (match := SIZE.fullmatch(str(size).strip())) or match[2].lower() == "bpw":
        raise InputError(f"{flag} takes a size such as 8GB or 7.5GiB, and not {size}.")
    return Size.parse(str(size)).in_bytes(0)


def file_tag(outtype: str) -> str:
    """Return a type as a file's name has it. A size has no dot, or `-hf REPO:5GB` would match NAME-4.5GB.gguf too."""
    return outtype.upper().replace("BPW", "bpw").replace(".", "_")


def needs_imatrix(outtype: str) -> bool:
    return outtype in (*NEED_IMATRIX, IMATRIX) or is_fitted(outtype)


def asks_for_calibration(options: Options) -> bool:
    return bool(options.calibration or options.calibration_tokens or options.uses_gptq)


def measures_imatrix(outtypes: tuple[str, ...], options: Options) -> bool:
    """Return whether an imatrix must be measured: one is requested or needed, and none is given."""
    return not options.imatrix and (asks_for_calibration(options) or any(map(needs_imatrix, outtypes)))


def is_converter_type(outtype: str, options: Options) -> bool:
    """Return whether llama.cpp's converter, rather than its quantizer, chooses each tensor's type."""
    return outtype in CONVERTER_TYPES and not options.type_flags


def with_output_type(options: Options) -> Options:
    """Return the options with --fit moved into `outtype`, and portkit's own flags after `--` made into options."""
    goals = {"--fit": options.fit, "--fit-memory": options.fit_memory, "--fit-kl": options.fit_kl}
    if (given := [flag for flag, value in goals.items() if value is not None])[1:]:
        raise InputError(f"{given[0]} and {given[1]} each choose the size. Give only one of them.")
    if given and options.outtype:
        raise InputError(f"{given[0]} chooses the types itself. Leave out --outtype, or pin some with --tensor-type.")
    if options.context and options.fit_memory is None:
        raise InputError("--context is the context that --fit-memory counts. Give that too, or leave it out.")
    if options.fit_memory is not None:
        memory_size(options.fit_memory, "--fit-memory")
        options = replace(options, outtype=f"{str(options.fit_memory).replace(' ', '')}_ram")
    if options.fit_kl is not None:
        if not LEAST_KL <= options.fit_kl <= MOST_KL:
            raise InputError(f"--fit-kl takes a mean KL from {LEAST_KL:f} to {MOST_KL}, such as 0.02.")
        options = replace(options, outtype=f"kl{options.fit_kl:f}".rstrip("0").rstrip("."))
    if options.fit is not None:
        Size.parse(size := str(options.fit).replace(" ", ""))
        options = replace(options, fit=None, outtype=size if is_size(size) else f"{size}b")
    return options.with_own_flags_from_upstream_args()


def check_type(outtype: str, reporter: Reporter, flag: str = "--outtype") -> None:
    if outtype in CONVERTER_TYPES or is_size(outtype):
        return
    if outtype not in (others := quantizer_types(ensure_tree(pin(), reporter))):
        raise InputError(f"{outtype} is not an output type. {flag} takes: {', '.join([*CONVERTER_TYPES, *others])}.")


def check_quantization_options(outtypes: tuple[str, ...], options: Options, flags: UpstreamFlags) -> None:
    """Check that the imatrix, calibration and tensor type options are valid and suit the output types."""
    paths = {"--imatrix": options.imatrix, "--calibration": options.calibration}
    given = paths | {"--calibration-tokens": options.calibration_tokens, "--rounding gptq": options.uses_gptq}
    if (flag := next(filter(given.get, given), None)) and all(is_converter_type(each, options) for each in outtypes):
        raise InputError(f"{flag} has no effect on {outtypes[0]}. Leave it out, or choose a type such as q4_k_m.")
    for flag, path in paths.items():
        if path and not path.is_file():
            raise InputError(f"There is no file {path}. Check the path given to {flag}.")
    if options.imatrix:
        ImatrixFile.read(options.imatrix)  # refuses any other file
    if options.imatrix and asks_for_calibration(options) and not (options.uses_gptq or any(map(is_fitted, outtypes))):
        flag = "--calibration" if options.calibration else "--calibration-tokens"
        raise InputError(f"{flag} makes an importance matrix, and --imatrix gives one. Leave one out.")
    if options.uses_gptq and (part := flags.first(*PARTS, "remote", "bigendian", "use_temp_file")):
        raise InputError(
            f"--rounding gptq has to run the model and write it itself, which {part} rules out. Leave one out."
        )
    if measures_imatrix(outtypes, options) and (part := flags.first(*PARTS, "remote", "bigendian")):
        raise InputError(f"With {part} there is no model to run for an importance matrix. Give --imatrix FILE.")
    if any(map(is_fitted, outtypes)) and (part := flags.first(*PARTS, "remote", "dry_run")):
        raise InputError(f"--fit has to write and run whole models, which {part} rules out. Leave one out.")
    if (options.type_flags and "auto" in outtypes) or (options.tensor_types and {"f32", "f16", "bf16"} & {*outtypes}):
        raise InputError(
            f"{options.type_flags[0]} changes a quantized mix. Give --outtype one, such as q4_k_m or q8_0."
        )
    for each in options.tensor_types:
        pattern, equals, _ = each.partition("=")
        try:
            re.compile(pattern.lower())
        except re.error as error:
            raise InputError(
                f"--tensor-type {each}: {pattern} is not a regular expression ({error}). Fix it."
            ) from error
        if not pattern or not equals:
            raise InputError(f"--tensor-type takes PATTERN=TYPE, such as attn_v=q6_k, and not {each}.")
    chosen_types = [value.rpartition("=")[2] for value in options.type_flags[1::2]]
    valid_types = [each.name.lower() for each in known_types() if each.errors and each.can_be_chosen]
    if (unknown := next((each for each in chosen_types if each.lower() not in valid_types), None)) is not None:
        raise InputError(f"{unknown or 'Nothing'} is not a tensor's type. Those are: {', '.join(valid_types)}.")
