"""Assignments, and the shell's own commands that change variables."""

from simflow.training.launch.shell.arithmetic import evaluate
from simflow.training.launch.shell.commands import DECLARATIONS
from simflow.training.launch.shell.conditions import Truth
from simflow.training.launch.shell.expansion import array_key, fields, joined
from simflow.training.launch.shell.state import State
from simflow.training.launch.shell.syntax import Assignment, Simple
from simflow.training.launch.unknown import is_known, unknown

BUILTINS = (*DECLARATIONS, "let", "unset", "shift", "set", "read", "mapfile", "readarray")


def assign(assignment: Assignment, state: State, line: int) -> None:
    name = assignment.name
    if assignment.items is None:
        subscript = assignment.subscript
        key = "0" if subscript is None else array_key(name, subscript, state, line)
        before = state.variables.get(name, {}).get(key, "") if assignment.appends else ""
        state.set(name, before + joined(assignment.value, state), key)
        return
    array = dict(state.variables.get(name, {})) if assignment.appends else {}
    state.budget.spend(len(array) // 16)
    for subscript, word in assignment.items:
        if subscript is not None:
            array[array_key(name, subscript, state, line)] = joined(word, state)
            continue
        for value in fields([word], state):
            array[str(len(array))] = value
    state.variables[name] = array


def run_builtin(words: list[str], command: Simple, state: State) -> Truth:
    name, arguments = words[0], words[1:]
    if name in DECLARATIONS:
        _declare(name, arguments, command, state)
    elif name == "let":
        values = [evaluate(argument, state, command.line) for argument in arguments or ["0"]]
        return values[-1] != "0" if is_known(values[-1]) else None
    elif name == "unset":
        for variable in arguments:
            state.variables.pop(variable, None)
    elif name == "shift":
        count = evaluate("".join(arguments) or "1", state, command.line)
        state.arguments = state.arguments[int(count) if is_known(count) else 1 :]
    elif name == "set":
        if "--" in arguments:
            state.arguments = arguments[arguments.index("--") + 1 :]
        elif arguments[:1] in (["-a"], ["+a"]):
            state.exports_all = arguments[0] == "-a"
    else:
        documents = [each.word for each in command.redirects if each.operator in ("<<", "<<-")]
        value = unknown("input that the script reads", state.path, command.line)
        if documents and "-d" in arguments:  # `read -d '' NAME <<EOF` takes the whole document.
            value = joined(documents[0], state)
        for variable in filter(str.isidentifier, arguments):
            state.variables[variable] = {"0": value}
        return None
    return True


def _declare(name: str, arguments: list[str], command: Simple, state: State) -> None:
    switches = "".join(each for each in arguments if each.startswith("-"))
    names = [assignment.name for assignment in command.assignments]
    for argument in arguments:
        variable, equals, value = argument.partition("=")
        if variable.isidentifier():
            names.append(variable)
            if equals:
                state.set(variable, value)
    if "A" in switches:
        state.associative.update(names)
    for assignment in command.assignments:
        assign(assignment, state, command.line)
        value = state.value(assignment.name) or ""
        if "i" in switches:
            state.set(assignment.name, evaluate(value, state, command.line))
        elif "n" in switches and name != "export":
            # A reference is taken as a copy: scripts use it to pick a table to read.
            state.variables[assignment.name] = state.variables.get(value, {})
            if value in state.associative:
                state.associative.add(assignment.name)
    if name == "export" or "x" in switches:
        state.exported.update(names)
