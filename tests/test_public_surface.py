"""What release 45456bc made public stays.

A surface is a set of facts about each public thing, such as "argument 1 is request". The stored one came from running
these functions on that release. Facts may be added but not lost, except that a requirement may be lost but not added.
The top-level keys of a graph, and the formats of files, are held by test_stored.py.
"""

import argparse
import dataclasses
import inspect
import pkgutil
import tomllib
from collections import defaultdict
from functools import cached_property, reduce
from operator import getitem
from pathlib import Path

import msgspec
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families
from support.running import cli
from support.serving import Server, eventually

import omni_orchestrate
from omni_orchestrate import Pipeline, StageError, stages
from omni_orchestrate.cli.arguments import make_parser
from omni_orchestrate.graph.graph import Graph
from omni_orchestrate.graph.registry import ENTRY_POINTS, find_stage
from omni_orchestrate.graph.schema import ConversationOptions, Limits, ServeOptions, StageConfig
from omni_orchestrate.stages import kit

STORED = Path(__file__).parent / "fixtures/stored_v1"
EVERY_ROUTE = STORED / "graphs/every_route.yaml"
PYPROJECT = Path(__file__).parents[1] / "pyproject.toml"
BUILT_IN_STAGES = ["thinker", "talker", "codec", "listener", "pooler", "piper_talker", "piper_codec"]
BUILT_IN_STAGES += ["speakable", "aligner"]
PROTOCOLS = {"__enter__", "__exit__", "__iter__", "__next__", "__aenter__", "__aexit__", "__aiter__", "__anext__"}
WORKERS_FIELDS = {"playback", "outbox", "batch"}  # of `Job`, and not for a stage to use
# Each has its upgrade step in CHANGELOG.md.
CHANGED = {"pooler params.truncate": {"defaults to True": "defaults to False"}}
RENAMED = {"Weights.rounded": "Weights.quantized"}


def breaks(stored, today):
    found = []
    for thing, facts in stored.items():
        if (thing := RENAMED.get(thing, thing)) not in today:
            found.append(f"{thing} is gone")
            continue
        facts = [CHANGED.get(thing, {}).get(fact, fact) for fact in facts]
        lost, gained = set(facts) - set(today[thing]), set(today[thing]) - set(facts)
        found += [f"{thing}: no longer true: {fact}" for fact in sorted(lost) if not fact.startswith("requires ")]
        found += [f"{thing}: now {fact}" for fact in sorted(gained) if fact.startswith("requires ")]
    return found


def assert_kept(part, today):
    assert breaks(yaml.safe_load((STORED / "surface.yaml").read_text())[part], today) == []


# Python


def show(value):
    if isinstance(value, frozenset):
        return repr(sorted(value))
    if inspect.isfunction(value):
        return "a function"
    return value.__name__ if isinstance(value, type) else repr(value)


def signature_facts(function, skip=()):
    if inspect.iscoroutinefunction(function):
        yield "is async"
    parameters = [
        parameter
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in {"self", *skip}
    ]
    for position, parameter in enumerate(parameters, 1):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"takes {parameter.kind.description} arguments"
            continue
        if parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"argument {position} is {parameter.name}"
        if parameter.kind is not parameter.POSITIONAL_ONLY:
            yield f"takes {parameter.name} by name"
        if parameter.default is parameter.empty:
            yield f"requires {parameter.name}"
        else:
            yield f"{parameter.name} defaults to {show(parameter.default)}"


def field_names(kind):
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return kind.__struct_fields__ if issubclass(kind, msgspec.Struct) else ()


def class_surface(name, kind):
    # Exceptions that take the usual arguments have no signature to inspect.
    has_signature = inspect.isfunction(kind.__init__) or issubclass(kind, msgspec.Struct)
    facts = list(signature_facts(kind, skip=WORKERS_FIELDS)) if has_signature else []
    if issubclass(kind, Exception):
        facts += [f"is caught as {base.__name__}" for base in kind.__mro__[1:-2]]
    fields = field_names(kind)
    facts += [f"has {field}" for field in fields if field not in WORKERS_FIELDS]
    facts += [f"requires a subclass to define {member}" for member in sorted(vars(kind).get("__abstractmethods__", ()))]
    surface = {name: facts}
    modules = ("omni_orchestrate", "contextlib", "collections.abc")  # the last two lend `__enter__` and `__iter__`
    ours = [base for base in kind.__mro__ if base.__module__.startswith(modules)]
    for member in sorted({member for base in ours for member in vars(base)} - set(fields)):
        if member.startswith("_") and member not in PROTOCOLS:
            continue
        value = getattr(kind, member)
        if isinstance(value, property | cached_property):
            facts.append(f"has {member}")
        elif inspect.isroutine(value):
            bound = ["is a class method"] if inspect.ismethod(value) else []
            surface[f"{name}.{member}"] = [*bound, *signature_facts(value)]
        else:
            facts.append(f"{member} defaults to {show(value)}")
    return surface


def python_surface():
    surface = {}
    for module in (omni_orchestrate, stages, kit):
        surface[module.__name__] = [f"exports {name}" for name in module.__all__]
        for name in module.__all__:
            if inspect.isclass(value := getattr(module, name)):
                surface |= class_surface(name, value)
            elif inspect.isfunction(value):  # and not a type's alias
                surface[name] = list(signature_facts(value))
    # Only a pipeline or a stage makes these, so their constructors are internal.
    for name in ("Stream", "AsyncStream", "Response", "ConversationEvent", "Weights", "Reference"):
        surface[name] = [fact for fact in surface[name] if fact.startswith("has ")]
    return surface


def test_python_names_and_signatures_stay():
    assert_kept("python", python_surface())


def test_attributes_of_instances_stay(cluster):
    with Pipeline.from_yaml(EVERY_ROUTE) as pipeline, pipeline.stream({"id": "a", "text": "b", "seed": 3}) as stream:
        assert (list(pipeline.voices), stream.id, stream.seed) == ([], "a", 3)
    assert StageError("talker", "died").stage == "talker"


# The command line


def argument_facts(action):
    yield f"takes {'no value' if action.nargs == 0 else 'a value'}"
    if isinstance(action, argparse._AppendAction):
        yield "may be repeated"
    yield f"defaults to {action.default!r}"
    yield from (f"may be {choice}" for choice in action.choices or ())


def command_surface():
    project = tomllib.loads(PYPROJECT.read_text())["project"]
    surface = {"package": [f"is named {project['name']}", f"finds stages in the entry-point group {ENTRY_POINTS}"]}
    surface["package"] += [f"installs the command {name}" for name in project["scripts"]]
    surface["package"] += [f"has the extra {name}" for name in project["optional-dependencies"]]
    # argparse has no public way to list a parser's arguments.
    (commands,) = (action.choices for action in make_parser()._actions if action.nargs == argparse.PARSER)
    for command, parser in commands.items():
        positional = [action for action in parser._actions if not action.option_strings]
        surface[command] = [f"argument {place} is {action.metavar}" for place, action in enumerate(positional, 1)]
        for action in parser._actions:
            if action.required:
                surface[command].append(f"requires {(action.option_strings or [action.metavar])[0]}")
            for flag in set(action.option_strings) - {"-h", "--help"}:
                surface[f"{command} {flag}"] = list(argument_facts(action))
    return surface


def test_commands_and_flags_stay(monkeypatch):
    for variable in ("OMNI_ORCHESTRATE_API_KEY", "OMNI_ORCHESTRATE_ADMIN_KEY"):
        monkeypatch.setenv(variable, f"${variable}")
    assert_kept("commands", command_surface())


def test_the_console_command_names_a_function():
    target = tomllib.loads(PYPROJECT.read_text())["project"]["scripts"]["omni-orchestrate"]
    assert callable(pkgutil.resolve_name(target))


# Graphs and request bodies, both read from JSON Schema


def schema_surface(name, schema, document):
    """The facts of a value, and under `name.field` and `name[]` those of the values inside it."""
    surface = defaultdict(list)

    def visit(name, schema):
        facts = surface[name]
        if "default" in schema and not isinstance(schema["default"], dict):  # a mapping's fields have their own
            default = schema["default"]
            many = isinstance(default, list | tuple) and default
            facts += [f"holds {item!r} by default" for item in default] if many else [f"defaults to {default!r}"]
        if "$ref" in schema:
            visit(name, reduce(getitem, schema["$ref"].split("/")[1:], document))
        for choice in schema.get("anyOf", schema.get("oneOf", ())):
            visit(name, choice)
        if values := schema.get("enum", [schema["const"]] if "const" in schema else []):
            facts += [f"may be {value!r}" for value in values]
        elif "type" in schema:
            facts.append(f"may be of type {schema['type']}")
        facts += [f"requires {field}" for field in schema.get("required", ())]
        for field, inner in schema.get("properties", {}).items():
            visit(f"{name}.{field}", inner)
        if schema.get("items"):
            visit(f"{name}[]", schema["items"])

    visit(name, schema)
    return {name: list(dict.fromkeys(facts)) for name, facts in surface.items()}


def settings_surface(name, kind):
    schema = msgspec.json.schema(kind)
    return schema_surface(name, schema, schema)


def graph_surface():
    surface = settings_surface("limits", Limits) | settings_surface("serve", ServeOptions)
    surface |= settings_surface("stage", StageConfig) | settings_surface("conversation", ConversationOptions)
    for uses in BUILT_IN_STAGES:
        kind = find_stage(uses, Path())
        # In order, since a list of `inputs` fills the free ports from the first.
        facts = [f"input {place} is {port}: {show(kind.inputs[port])}" for place, port in enumerate(kind.inputs, 1)]
        facts += [f"requires {port}" for port in kind.inputs if port not in kind.optional]
        facts += [f"gives {port}: {show(payload)}" for port, payload in kind.outputs.items()]
        surface[f"uses {uses}"] = facts
        surface |= settings_surface(f"{uses} options", kind.Options) | settings_surface(f"{uses} params", kind.Params)
    for line in cli("init").stdout.splitlines():
        graph = Graph.load(name := line.split()[0])
        facts = [f"has the stage {stage}" for stage in graph.nodes]  # which `--set` and `params` name
        surface[f"graph {name}"] = facts + [f"gives {out}: {show(edge.payload)}" for out, edge in graph.outputs.items()]
    return surface


def test_graph_keys_built_in_stages_and_shipped_graphs_stay():
    assert_kept("graphs", graph_surface())


# HTTP


@pytest.fixture(scope="module")
def server(cluster, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), EVERY_ROUTE, "--admin-key", "an-admin-key") as server:
        yield server


def route_surface(server):
    document = server.http.get("/openapi.json").json()
    surface = {"GET /": [f"answers with {server.http.get('/').headers['content-type'].partition(';')[0]}"]}
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            route = f"{method.upper()} {path}"
            surface[route] = [f"answers with {kind}" for kind in operation["responses"]["200"]["content"]]
            surface[route] += [
                f"requires {parameter['name']}"
                for parameter in operation.get("parameters", ())
                if parameter["required"]
            ]
            if body := operation.get("requestBody"):
                surface |= schema_surface(f"{route} body", next(iter(body["content"].values()))["schema"], document)
    return surface


def test_routes_and_their_bodies_stay(server):
    assert_kept("routes", route_surface(server))


def metric_surface(server):
    server.http.post("/v1/audio/speech", json={"input": "hi"}).raise_for_status()
    eventually(lambda: server.metric("omni_requests_total"))  # a counter shows its labels only once it has counted
    return {
        family.name: [
            f"is a {family.type}",
            *sorted({f"has the series {sample.name}" for sample in family.samples}),
            *sorted({f"has the label {label}" for sample in family.samples for label in sample.labels}),
        ]
        for family in text_string_to_metric_families(server.http.get("/metrics").text)
        if not family.name.endswith("_created")  # prometheus_client's own
    }


def test_metrics_stay(server):
    assert_kept("metrics", metric_surface(server))


# The comparison itself


@pytest.mark.parametrize(
    ("changed", "compatible"),
    [
        (lambda a, b=1, d=3, *, c=2, e=4: None, True),
        (lambda a=0, b=1, c=2: None, True),
        (lambda a, *, c=2: None, False),
        (lambda a, renamed=1, *, c=2: None, False),
        (lambda a, d=3, b=1, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, /, b=1, *, c=2: None, False),
        (lambda a, b=5, *, c=2: None, False),
        (lambda a, b=1, *, c=2, d: None, False),
    ],
)
def test_only_changes_that_break_a_caller_count(changed, compatible):
    stored = {"f": list(signature_facts(lambda a, b=1, *, c=2: None))}
    assert (breaks(stored, {"f": list(signature_facts(changed)), "new": ["requires x"]}) == []) == compatible
