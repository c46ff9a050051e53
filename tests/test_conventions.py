"""Rules for the source that no linter checks."""

import ast
import re
from collections import Counter
from pathlib import Path

import pytest

import ray_slots
from ray_slots.system.programs import Program
from testbed.system import find


def unexplained(source):
    lines = source.splitlines()
    for node in ast.walk(ast.parse(source)):
        suppresses = isinstance(node, ast.Call) and ast.unparse(node.func).endswith("suppress")
        passes = isinstance(node, ast.ExceptHandler) and isinstance(node.body[0], ast.Pass)
        if suppresses or passes:
            above, own = lines[node.lineno - 2].strip(), lines[node.lineno - 1 : node.end_lineno]
            if not (above.startswith("# ") or "  # " in "".join(own)):
                yield node.lineno


def test_each_suppressed_exception_says_why():
    files = find(Path(ray_slots.__file__).parent, "*.py")
    assert [f"{path}:{line}" for path in files for line in unexplained(path.read_text())] == []


@pytest.mark.parametrize("source", ["\nwith suppress(E):\n x", "\ntry: x\nexcept E: pass"])
def test_one_without_a_reason_is_found(source):
    assert len(list(unexplained(source))) == 1


def test_rays_internals_are_named_only_in_ray_compat():
    internals = (
        r"ray\._|\._private\b|autoscaler\.v2|ray\.core\b|session_latest|raylet\.out|_getframe"
        r"|RAY_(?!SLOTS|ADDRESS|API_SERVER|AUTH_|HEAD_IP|TMPDIR|LOGS)[A-Za-z]+_\w+\"|AUTOSCALER_\w+\""
    )
    package = Path(ray_slots.__file__).parent
    found = {path for path in find(package, "*.py") if re.search(internals, path.read_text())}
    assert {path.relative_to(package).parts[0] for path in found} == {"ray_compat"}


def test_tests_search_folders_in_a_way_that_bears_changes():
    root = Path(__file__).parents[1]
    files = [path for each in ("tests", "testbed") for path in find(root / each, "*.py")]
    searches = re.compile(r"\.rglob\(|(?<!ROOT)\.glob\(.*\*\*/")
    assert [path for path in files if searches.search(path.read_text())] == []


def sources():
    package = Path(ray_slots.__file__).parent
    return {str(path.relative_to(package)): path.read_text() for path in find(package, "*.py")}


def test_each_entry_point_is_listed():
    with_main = {name for name, text in sources().items() if re.search(r"(?m)^def main\(", text)}
    listed = {each.value.removeprefix("ray_slots.").replace(".", "/") + ".py" for each in Program}
    assert with_main - listed == {"cli/main.py", "host/boot.py"} and listed <= with_main


def test_our_variables_are_named_in_one_file():
    naming = [name for name, text in sources().items() if re.search(r"[\"']_?RAY_SLOTS_", text)]
    assert naming == ["system/envvars.py"]


def test_no_text_or_list_is_multiplied_by_a_condition():
    def is_conditional(node):
        is_product = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)
        if not (is_product and isinstance(node.left, (ast.List, ast.JoinedStr, ast.Constant))):
            return False
        is_number = isinstance(getattr(node.left, "value", None), (int, float))
        is_count = isinstance(node.right, ast.Constant) or ast.unparse(node.right).isupper()
        return not (is_number or is_count)

    assert is_conditional(ast.parse('["a"] * (b > 1)', mode="eval").body)
    trees = {name: ast.walk(ast.parse(text)) for name, text in sources().items()}
    assert [
        (name, n.lineno) for name, tree in trees.items() for n in tree if is_conditional(n)
    ] == []


def test_each_class_has_a_name_of_its_own():
    classes = Counter(re.findall(r"(?m)^class ([A-Z]\w+)", "\n".join(sources().values())))
    assert len(classes) > 100 and [name for name, count in classes.items() if count > 1] == []


def test_a_variable_is_named_for_what_it_holds():
    def has_each(text):
        return any(getattr(node, "id", None) == "each" for node in ast.walk(ast.parse(text)))

    assert has_each("[each for each in slots]")
    assert [name for name, text in sources().items() if has_each(text)] == []


def test_no_decision_answers_with_nan_or_infinity():
    special = re.compile(r"math\.(nan|inf)\b|float\(.-?(nan|inf)")
    deciding = ("policy/", "controllers/", "stages/")
    texts = {name: text for name, text in sources().items() if name.startswith(deciding)}
    assert texts and [name for name, text in texts.items() if special.search(text)] == []
