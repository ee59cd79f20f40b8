"""Runs the fuzzers one after another, and prints what each did. `make fuzz` builds and runs this.

What they learn stays in the work folder for the next run. With --keep, the part of it that covers
most for its size joins the corpus that the tests replay.
"""

import argparse
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from seeds import Seeds

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
KEPT_BYTES = 24_000  # For each target.

# Each target's longest input, and the sources whose strings make its dictionary.
TARGETS = {
    "gguf": (16384, ["src/format/gguf.c", "src/text/read/gguf.c", "src/models/**/*.c"]),
    "safetensors": (12288, ["src/format/safetensors.c", "src/quant/quant.c", "src/models/**/*.c"]),
    "tower": (8192, ["src/format/gguf.c", "src/models/qwen_tower.c"]),
    "pickle": (8192, ["src/format/p*.c", "src/models/rwkv*.c"]),
    "character_map": (2048, ["src/text/character_map.c"]),
    "sentencepiece": (
        2048,
        ["src/text/read/sentencepiece.c", "src/text/unigram.c", "src/text/read/builder.c"],
    ),
    "tokenizer": (8192, ["src/text/**/*.c"]),
    "jinja": (2048, ["src/jinja/*.c"]),
    "schema": (2048, ["src/grammar/*.c"]),
    "gbnf": (1024, ["src/grammar/gbnf.c"]),
    "regex": (256, ["src/grammar/regex_tree.c", "src/grammar/unicode_property.c"]),
    "tool_calls": (1024, ["src/chat/tools/*", "src/chat/turns/reply.c"]),
    "state": (4096, ["src/runtime/state*.c", "src/quant/quant.c"]),
    "transcript": (1024, ["src/chat/transcript.c"]),
    "picture": (2048, ["src/image/*.c"]),
    "hub_name": (256, ["src/hub/name.c"]),
    "ollama": (1024, ["src/hub/ollama.c"]),
    "modules": (2048, ["src/models/loading/pooling.c"]),
    "request": (2048, ["server/**/*.c", "src/chat/**/messages.c", "src/chat/**/constraints.c"]),
}
EDGES = "0 -1 0.5 1e308 65536 2147483647 4294967296 9223372036854775807 null true [] {} \\u0000"
PUNCTUATION = "{{ }} {% %} {%- -%} {# #} ** // == \\ud83d"


def dictionary(sources: list[str]) -> str:
    text = "".join(path.read_text() for pattern in sources for path in ROOT.glob(pattern))
    literals = re.findall(r'"((?:[^"\\\n]|\\.)*)"', text)
    words = {word for word in literals if re.fullmatch(r"[^ %\\]{2,40}", word)}
    words = {word for word in words if not word.endswith(".h")} | {
        *EDGES.split(),
        *PUNCTUATION.split(),
    }
    return "".join('"' + "".join(f"\\x{b:02x}" for b in w.encode()) + '"\n' for w in sorted(words))


def sow(name: str, gander: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for index, seed in enumerate(getattr(Seeds(gander, Path(scratch)), name)()):
            (folder / f"seed-{index}").write_bytes(seed)


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def cpu_seconds_of(process: subprocess.Popen[bytes]) -> float:
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    user, system = fields[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def let_run(process: subprocess.Popen[bytes], seconds: int) -> int:
    """Stops a fuzzer after that much CPU time, so that a busy machine fuzzes no less than an idle
    one. Returns its status."""
    while process.poll() is None and cpu_seconds_of(process) < seconds:
        time.sleep(1)
    process.send_signal(signal.SIGUSR1)  # libFuzzer finishes its input, and reports.
    return process.wait()


def last_number(pattern: str, text: str) -> int:
    return int((re.findall(pattern, text) or [0])[-1])


def fuzz(name: str, fuzzer: Path, work: Path, seconds: int) -> bool:
    """False after a finding, which is saved in `work`."""
    longest, sources = TARGETS[name]
    words, log = work / f"{name}.dict", work / f"{name}.log"
    words.write_text(dictionary(sources))
    options = [f"-dict={words}", f"-max_len={longest}"]
    options += [f"-artifact_prefix={work}/{name}-", "-print_final_stats=1"]
    started, cpu = time.monotonic(), cpu_seconds()
    with log.open("w") as stream:
        command = [fuzzer, *options, work / name, *HERE.glob(f"corpus/{name}")]
        status = let_run(subprocess.Popen(command, stderr=stream), seconds)
    text = log.read_text(errors="replace")
    runs, edges = last_number(r"executed_units: (\d+)", text), last_number(r" cov: (\d+)", text)
    print(
        f"{name:14}{time.monotonic() - started:5.0f} s,{cpu_seconds() - cpu:5.0f} s of CPU,"
        f"{runs:10} runs,{edges:6} edges: {f'see {log}' if status else 'no finding'}",
        flush=True,
    )
    return status == 0


def keep(name: str, fuzzer: Path, work: Path) -> None:
    """Picks greedily, by new edges for each byte. Inputs with names of their own were findings, and
    stay."""
    corpus, control = HERE / "corpus" / name, work / f"{name}.merge"
    corpus.mkdir(parents=True, exist_ok=True)
    for old in corpus.glob("[0-9]*"):
        shutil.move(old, work / name / f"kept-{old.name}")
    control.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as empty:
        options = ["-set_cover_merge=1", f"-merge_control_file={control}"]
        subprocess.run([fuzzer, *options, empty, work / name], check=True, capture_output=True)
    lines = control.read_text().splitlines()
    paths = [Path(line) for line in lines[2 : 2 + int(lines[0])]]
    rows = (line.split() for line in lines if line.startswith("FT "))
    edges = {paths[int(row[1])].read_bytes(): {int(f) // 8 for f in row[2:]} for row in rows}
    covered: set[int] = set()
    room = KEPT_BYTES
    for index in range(len(edges)):
        useful = [data for data in edges if len(data) <= room and edges[data] - covered]
        if not useful:
            break
        best = max(useful, key=lambda data: len(edges[data] - covered) / (len(data) + 1000))
        (corpus / f"{index:02}").write_bytes(best)
        covered |= edges[best]
        room -= max(len(best), 1000)  # So that the files are few.
    print(f"{name:14}kept {len(covered)} of {len(set().union(*edges.values()))} edges")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--gander", type=Path, default=ROOT / "build/gander")
    parser.add_argument("--fuzzers", type=Path, default=ROOT / "build-fuzz/tests/fuzz")
    parser.add_argument("--work", type=Path, default=ROOT / "build-fuzz/work")
    parser.add_argument("--seconds", type=int, default=600, help="of CPU time for each; 0 for none")
    parser.add_argument("--keep", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - set(TARGETS):
        parser.error(f"no target {min(unknown)}")
    os.environ.setdefault("UBSAN_OPTIONS", "print_stacktrace=1")
    sound = True
    for name in arguments.targets or TARGETS:
        fuzzer = arguments.fuzzers / f"fuzz_{name}"
        sow(name, arguments.gander, arguments.work / name)
        if arguments.seconds:
            sound &= fuzz(name, fuzzer, arguments.work, arguments.seconds)
        if arguments.keep:
            keep(name, fuzzer, arguments.work)
    sys.exit(not sound)


if __name__ == "__main__":
    main()
