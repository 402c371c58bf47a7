"""Whatever a checked script writes, and with whichever library, the user's files stay as they are."""

import sys
from pathlib import Path

import pytest

from minillm.probe.script import fence

from .scripts import LOOP, MODEL, passed, script

pytestmark = pytest.mark.slow

FILES = """
import logging, os, pathlib, shutil, sqlite3, subprocess, tempfile
from compression import bz2, gzip, lzma, zstd
torch.save(torch.ones(1), "sums.txt")
assert torch.load("sums.txt") == 1
with open(os.path.abspath("text.txt"), "a", encoding="utf-8") as log:
    log.write("more")
assert pathlib.Path("text.txt").read_text(encoding="utf-8").endswith("$x$\\nmore")
shutil.copy("text.txt", "link")
shutil.rmtree("runs")
assert not os.path.exists("runs/old/log")
os.makedirs("runs/new")
logging.FileHandler("runs/new/log", "w").stream.write("x")
with tempfile.NamedTemporaryFile(dir="runs", delete=False) as file:
    os.replace(file.name, "runs/last")
os.rename("runs", "moved")
assert sorted(path.name for path in pathlib.Path().glob("moved/**/*")) == ["last", "log", "new"]
assert "runs" not in os.listdir()
assert pathlib.Path("moved").copy("copied").move("gone").joinpath("new/log").info.is_file()
pathlib.Path("gone/last").copy("text.txt", preserve_metadata=True).move_into("gone")
assert not pathlib.Path("text.txt").exists()
for packer in (bz2, gzip, lzma, zstd):
    with packer.open("sums.txt", "wt") as file:
        file.write(packer.__name__)
    assert packer.open("sums.txt", "rt").read() == packer.__name__
sqlite3.connect("empty.db").execute("create table t (x)")
os.system("rm text.txt"), subprocess.run("rm sums.txt", shell=True, check=True)
"""


@pytest.mark.parametrize("name", ["", ":Model(11)"])
def test_no_file_changes_although_the_script_sees_its_own_changes(name, cli):
    Path("runs/old").mkdir(parents=True)
    Path("runs/old/log").write_text("kept", encoding="utf-8")
    Path("empty.db").touch()
    Path("link").symlink_to("runs/old/log")
    script('if __name__ == "__main__":\n    main()', FILES + "main()\nos.remove('train.py')")

    def everything():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    before = everything()

    assert "causal" in passed(cli(f"check train.py{name} --json"))
    assert everything() == before


WORKERS = """
import multiprocessing, pathlib

def prepare(name):
    pathlib.Path(name).write_text("new")

if __name__ == "__main__":
    with multiprocessing.get_context(%r).Pool(2) as pool:
        pool.map(prepare, ["sums.txt", "ids.txt"])
    assert open("sums.txt").read() == open("ids.txt").read() == "new"
"""


@pytest.mark.skipif(sys.platform == "win32", reason="workers are refused there")
@pytest.mark.parametrize("start", [None, "spawn", "fork"])
def test_a_scripts_workers_write_where_the_script_does(start, cli):
    before = Path("sums.txt").read_bytes()

    assert "causal" in passed(cli(script(text=WORKERS % start + MODEL + LOOP)))
    assert Path("sums.txt").read_bytes() == before and not Path("ids.txt").exists()


@pytest.mark.parametrize("name", ["", ":Model"])
def test_a_write_that_cannot_be_redirected_is_refused(name, cli):
    before = Path("sums.txt").read_bytes()
    script(text="import io\nio.FileIO('sums.txt', 'w')")

    cli(f"check train.py{name}").assert_refused("PermissionError")
    assert Path("sums.txt").read_bytes() == before


@pytest.mark.skipif(not fence.version(), reason="needs Landlock")
@pytest.mark.parametrize("name", ["", ":Model"])
def test_compiled_code_cannot_change_a_file_either(name, cli):
    script(text="import ctypes\nassert ctypes.CDLL(None).unlink(b'sums.txt') == 0")

    cli(f"check train.py{name}").assert_refused("AssertionError")
    assert Path("sums.txt").exists()


COMPILED = {
    "h5py": """
with h5py.File("kept.model", "w") as file:
    file["ids"] = [7]
assert h5py.File("kept.model")["ids"][0] == 7
""",
    "sentencepiece": """
open("new.txt", "w").write("a cat sat on a mat\\n" * 9)
sentencepiece.SentencePieceTrainer.train("--input=new.txt --model_prefix=kept --vocab_size=12 --model_type=bpe")
assert sentencepiece.SentencePieceProcessor(model_file="kept.model").vocab_size() == 12
""",
    "tokenizers": """
open("new.txt", "w").write("a cat sat on a mat\\n" * 9)
first = tokenizers.ByteLevelBPETokenizer()
first.train("new.txt")
first.save_model(".")
assert tokenizers.ByteLevelBPETokenizer("vocab.json", "merges.txt").encode(" cat").tokens == ["Ġcat"]
""",
}


@pytest.mark.parametrize("package", COMPILED)
def test_a_known_compiled_library_reads_back_what_it_wrote(package, cli):
    pytest.importorskip(package)
    kept = [Path("kept.model"), Path("vocab.json")]
    for path in kept:
        path.write_text("kept", encoding="utf-8")

    assert "causal" in passed(cli(script(text=f"import {package}\n{COMPILED[package]}{MODEL}{LOOP}")))
    assert [path.read_text(encoding="utf-8") for path in kept] == ["kept", "kept"]


def test_without_the_kernels_fence_an_unknown_compiled_library_must_be_trusted(cli, monkeypatch):
    pytest.importorskip("grimp")
    for name in [name for name in sys.modules if name.startswith("grimp")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(fence, "version", lambda: 0)
    script(text=f"import grimp, sqlite3\n{MODEL}")

    cli("check train.py:Model(11)").assert_refused("cannot keep grimp from changing your files")
    monkeypatch.setenv("MINILLM_TRUST", "other,grimp")
    assert cli("check train.py:Model(11)").status == 0
