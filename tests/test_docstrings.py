"""Every public name has a complete NumPy-style docstring, whose examples run."""

import doctest
import inspect
import re
import shutil
from annotationlib import Format
from dataclasses import fields, is_dataclass
from importlib import import_module
from importlib.util import find_spec

import pytest
from numpydoc.docscrape import NumpyDocString

import streamscale as ss
from tests.support import ROOT

HAS_TORCH = find_spec("torch") is not None  # `make test` does not install it
MODULE_NAMES = ["streamscale", "streamscale.sklearn", *(["streamscale.torch"] if HAS_TORCH else [])]
PYTORCH_HOOKS = {"TensorTransform.extra_repr"}
FUNCTIONS_WITHOUT_ERRORS = {"Batches.state_dict", "Drift.to_json", "TransformReport.to_json"}


def is_defined_in_package(value):
    definition = value.fget if isinstance(value, property) else value
    return (getattr(definition, "__module__", None) or "").startswith("streamscale")


def collect_public_objects():
    """Return the exported functions and classes, and the classes' members, by qualified name."""
    objects = {}
    for module in map(import_module, MODULE_NAMES):
        objects |= {name: getattr(module, name) for name in module.__all__ if name[0] != "_"}
    for class_name, owner in list(objects.items()):
        for name, member in inspect.getmembers(owner) if inspect.isclass(owner) else ():
            if not name.startswith("_") and is_defined_in_package(member):
                objects[f"{class_name}.{name}"] = member
    if HAS_TORCH:
        objects["Batches.__init__"] = objects["Batches"].__init__
    return {name: value for name, value in objects.items() if name not in PYTORCH_HOOKS}


OBJECTS = collect_public_objects()
FUNCTION_NAMES = [name for name, value in OBJECTS.items() if inspect.isroutine(value)]


def parse_docstring(name):
    return NumpyDocString(OBJECTS[name].__doc__ or "")


def get_signature(name):
    return inspect.signature(OBJECTS[name], annotation_format=Format.STRING)


@pytest.mark.parametrize("name", OBJECTS)
def test_docstring_starts_with_one_line_summary(name):
    (summary,) = parse_docstring(name)["Summary"]
    assert summary.endswith(".")


@pytest.mark.parametrize("name", [*FUNCTION_NAMES, "StreamScaler"])
def test_documented_parameters_match_signature(name):
    entries = [
        (parameter_name.lstrip("*"), entry)
        for entry in parse_docstring(name)["Parameters"]
        for parameter_name in entry.name.split(", ")
    ]
    parameters = dict(get_signature(name).parameters)
    parameters.pop("self", None)
    assert sorted(parameter_name for parameter_name, _ in entries) == sorted(parameters)

    for parameter_name, entry in entries:
        assert entry.desc, parameter_name
        default = parameters[parameter_name].default
        if default is inspect.Parameter.empty:
            pattern = r"(?!.*(optional|default)).+"
        elif default in (None, ()):
            pattern = r".+, (optional|default: .+)"
        else:
            pattern = rf".+, default: {re.escape(repr(default))}"
        assert re.fullmatch(pattern, entry.type), parameter_name


@pytest.mark.parametrize("name", FUNCTION_NAMES)
def test_function_documents_result_errors_and_examples(name):
    docstring = parse_docstring(name)
    has_result = get_signature(name).return_annotation not in (None, "None")
    assert bool(docstring["Returns"]) == has_result
    assert bool(docstring["Raises"]) == (name not in FUNCTIONS_WITHOUT_ERRORS)
    assert any(line.startswith(">>>") for line in docstring["Examples"])
    for entry in docstring["Raises"]:
        assert entry.type == "RuntimeError" or issubclass(OBJECTS[entry.type], ss.StreamscaleError)


@pytest.mark.parametrize("name", [name for name, value in OBJECTS.items() if is_dataclass(value)])
def test_documented_attributes_match_fields(name):
    entries = parse_docstring(name)["Attributes"]
    field_names = [field.name for field in fields(OBJECTS[name]) if field.name[0] != "_"]
    assert [entry.name for entry in entries if entry.type and entry.desc] == field_names


def test_reference_includes_every_exported_name():
    text = "".join(path.read_text("utf-8") for path in ROOT.glob("docs/reference/*.rst"))
    included_names = re.findall(r"^\.\. auto\w+:: (?:\w+\.)*(\w+)", text, flags=re.MULTILINE)
    assert {name for name in OBJECTS if "." not in name} - set(included_names) == set()


@pytest.mark.parametrize("name", [name for name in OBJECTS if parse_docstring(name)["Examples"]])
def test_examples_give_documented_output(name, tmp_path, monkeypatch):
    docstring = OBJECTS[name].__doc__
    if re.search(r">>> import .*torch", docstring):
        pytest.importorskip("torch")
    shutil.copytree(ROOT / "data", tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    examples = doctest.DocTestParser().get_doctest(docstring, {}, name, None, None)
    result = doctest.DocTestRunner(verbose=False).run(examples)
    assert result.attempted > 0
    assert result.failed == 0
