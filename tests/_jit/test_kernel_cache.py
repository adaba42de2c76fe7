import os
import subprocess
import sys

KERNEL = """
from helpers import bonus
from tiderl._jit.decorators import kernel
from tiderl._jit.compiler import get_dispatcher

@kernel
def total(x):
    return x + bonus()

print(total(1), sum(get_dispatcher(total).stats.cache_hits.values()))
"""
HELPER = """
from tiderl._jit.decorators import helper

AMOUNT = {}

@helper
def bonus():
    return AMOUNT
"""


def test_a_kernel_is_reused_until_a_helper_in_another_file_changes(tmp_path):
    def run_script(amount):
        (tmp_path / "helpers.py").write_text(HELPER.format(amount))
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "PYTHONDONTWRITEBYTECODE": "1"}
        return subprocess.check_output([sys.executable, tmp_path / "main.py"], env=environment, text=True).split()

    (tmp_path / "main.py").write_text(KERNEL)
    assert [run_script(1), run_script(1), run_script(2)] == [["2", "0"], ["2", "1"], ["3", "0"]]


def test_each_signature_is_cached_and_other_numba_code_is_unaffected(tmp_path):
    script = tmp_path / "twice.py"
    script.write_text(
        "import gc, numba\n"
        "from tiderl._jit.decorators import helper, kernel\n"
        "@helper\n"
        "def double(x):\n"
        "    return 2 * x\n"
        "@kernel\n"
        "def twice(x):\n"
        "    return double(x)\n"
        "print(twice(2), twice(0.25), double('a'), gc.isenabled())\n"
        "print(numba.cfunc('float64(float64)')(lambda x: max(x, 2.0)).ctypes(1))\n"
    )
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "NUMBA_DISABLE_JIT": "0"}
    for _ in range(2):
        process = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
        assert process.stdout.split() == ["4", "0.5", "aa", "True", "2.0"], process.stderr
    assert len(list((tmp_path / "cache").rglob("*.nbc"))) == 2


FIELDS = """
from typing import NamedTuple
from tiderl._jit.decorators import kernel

class Pair(NamedTuple):
    {}: float
    {}: float

@kernel
def get_first(pair: Pair) -> float:
    return pair.first

print(get_first(Pair(first=1.0, second=2.0)))
"""


def test_reordering_the_fields_of_an_argument_invalidates_the_cache(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    for fields in ("first", "second"), ("second", "first"):
        (tmp_path / "main.py").write_text(FIELDS.format(*fields))
        assert subprocess.check_output([sys.executable, tmp_path / "main.py"], env=environment) == b"1.0\n"


def test_kernels_compile_without_a_writable_cache_directory(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "main.py").write_text(FIELDS.format("first", "second"))
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "file" / "cache")}
    assert subprocess.check_output([sys.executable, tmp_path / "main.py"], env=environment) == b"1.0\n"


DEFERRED = """
import sys
from tiderl._jit import decorators

decorators._MAX_LIFETIME_SECONDS = 0

@decorators.deferred_kernel
def sum_integers(count):
    total = 0
    for index in range(count):
        total += index
    return total

print(sum_integers(100_000), "numba" in sys.modules)
"""


def test_a_deferred_kernel_compiles_once_earlier_processes_have_used_up_the_budget(tmp_path):
    (tmp_path / "main.py").write_text(DEFERRED)
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    outputs = [subprocess.check_output([sys.executable, tmp_path / "main.py"], env=environment) for _ in range(2)]
    assert outputs == [b"4999950000 False\n", b"4999950000 True\n"]
