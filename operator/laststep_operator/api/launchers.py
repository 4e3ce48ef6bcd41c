"""Decides whether a command starts its own ranks, as torchrun, accelerate and deepspeed do."""

import re
import shlex
from collections.abc import Iterator, Sequence
from itertools import dropwhile, pairwise, takewhile
from posixpath import basename

from laststep_common.invocation import ENVIRONMENT_MANAGERS, PYTHON, SHELLS

_PROGRAMS = {"torchrun", "deepspeed", "accelerate-launch"}
_MODULES = {
    "torch.distributed.run",
    "torch.distributed.launch",
    "accelerate.commands.launch",
    "deepspeed.launcher.runner",
    "deepspeed.launcher.launch",
}
_TRL_TRAINING_COMMANDS = {"sft", "dpo", "grpo", "kto", "reward", "rloo"}
# Words that run the rest of their line, after options of their own.
_WRAPPERS = {"exec", "env", "time", "timeout", "nice", "nohup", "numactl", "taskset", "stdbuf"}
_WRAPPERS |= {"tini", "dumb-init", "nsys", "if", "then", "else", "do", "until", "while", "{"}
_OPTIONS_THAT_NAME_PACKAGES = {"--with", "--extra", "--group", "--python", "--name"}
_ASSIGNMENT = re.compile(r"\w+=")
_SEPARATORS = ";&|()\n"


def starts_own_ranks(command: Sequence[str], counts_trl: bool = False) -> bool:
    """Returns whether the command runs a launcher such as torchrun.

    A launcher counts only as the program: `--strategy deepspeed` and `pip install accelerate` do
    not. With `counts_trl`, TRL's training commands count too.
    """
    return any(is_launcher(each) or (counts_trl and is_trl(each)) for each in programs(command))


def programs(command: Sequence[str]) -> Iterator[list[str]]:
    """Yields each program that the command runs, followed by its arguments.

    It looks through wrappers such as `env` and `uv run`, and into the script of `bash -c`.
    """
    words = list(dropwhile(_ASSIGNMENT.match, command))
    if not words:
        return
    program, arguments = basename(words[0]), words[1:]
    if program in _WRAPPERS or (program in ENVIRONMENT_MANAGERS and "run" in arguments):
        yield from programs(_unwrapped(words))
    elif program in SHELLS and (script := _script(arguments)):
        for line in _lines(script):
            yield from programs(line)
    else:
        yield words


def is_launcher(words: list[str]) -> bool:
    """Returns whether a program, given with its arguments, is torchrun or a similar launcher."""
    program, arguments = basename(words[0]), words[1:]
    if is_python(program):
        return _module(arguments) in _MODULES
    return program in _PROGRAMS or (program == "accelerate" and arguments[:1] == ["launch"])


def is_trl(words: list[str]) -> bool:
    """Returns whether a program, given with its arguments, is one of TRL's training commands.

    They start their ranks through torchrun or Accelerate.
    """
    return basename(words[0]) == "trl" and words[1:2] not in ([], ["env"], ["vllm-serve"])


def is_python(program: str) -> bool:
    """Returns whether the program's name or path is that of a Python interpreter."""
    return PYTHON.fullmatch(basename(program)) is not None


def _unwrapped(words: list[str]) -> list[str]:
    """Returns a command line without its leading wrapper, such as `env A=1` or `uv run`.

    The result is empty unless the wrapped program could start ranks: Python, a shell, torchrun,
    accelerate, deepspeed or trl.
    """
    for index, (previous, word) in enumerate(pairwise(words), start=1):
        name = basename(word)
        if _ASSIGNMENT.match(word) or previous in _OPTIONS_THAT_NAME_PACKAGES:
            continue
        if name in {*_PROGRAMS, *SHELLS, "accelerate"} or is_python(name):
            return words[index:]
        # After an option, trl may be the name of an environment or a folder: `conda run -n trl`.
        is_training = not _TRL_TRAINING_COMMANDS.isdisjoint(words[index + 1 : index + 2])
        if name == "trl" and (is_training or not previous.startswith("-")):
            return words[index:]
        is_option = word.startswith("-") or previous.startswith("-") or word[:1].isdecimal()
        if not is_option and name not in {*_WRAPPERS, *ENVIRONMENT_MANAGERS, "run", "profile"}:
            break
        if name.endswith((".py", ".sh")):
            break
    return []


def _module(arguments: list[str]) -> str | None:
    """Returns the module that follows `-m` in Python's arguments, if there is one."""
    options = list(takewhile(lambda word: not word.endswith(".py"), arguments))
    for option, value in pairwise(options):
        if re.fullmatch(r"-[A-Za-z]*m", option):
            return value
    return None


def _script(arguments: list[str]) -> str:
    """Returns the script that follows `-c` in a shell's arguments, or an empty string."""
    rest = dropwhile(lambda word: not re.fullmatch(r"-[a-z]*c[a-z]*", word), arguments)
    return next((word for word in rest if not word.startswith("-")), "")


def _lines(script: str) -> Iterator[list[str]]:
    """Yields the words of each simple command in a shell script, up to any unclosed quote."""
    script = re.sub(r"(?m)(^|[ \t])#[^\n]*", "", script.replace("\\\n", " "))
    lexer = shlex.shlex(script, posix=True, punctuation_chars=_SEPARATORS)
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    line: list[str] = []
    try:
        for word in lexer:
            if word and not word.strip(_SEPARATORS):
                yield line
                line = []
            else:
                line.append(word)
    except ValueError:
        pass
    yield line
