"""Lists, conditions, loops and functions of a shell script."""

import re

from simflow.errors import InputError, quoted
from simflow.training.launch.shell.commands import CommandScanner
from simflow.training.launch.shell.scanner import unclosed
from simflow.training.launch.shell.syntax import (
    Block,
    CaseStatement,
    For,
    Function,
    If,
    Node,
    Not,
    Parameter,
    Simple,
    Text,
    While,
    Word,
)

_ALONE = r"(?=[\s;&|<>()]|\Z)"
_OPENER = re.compile(rf"(?:if|for|while|until|case|\{{|\[\[|!){_ALONE}|\(\(?|")
_CLOSER = re.compile(rf"(?:then|elif|else|fi|do|done|esac|\}}){_ALONE}|\)|;;|;&|\Z")
_FUNCTION = re.compile(r"function[ \t]+([\w:.-]++)(?:[ \t]*\(\))?|([\w:.-]++)[ \t]*\([ \t]*\)")
_PIPE = re.compile(r"\|(?!\|)&?")
_JOIN = re.compile(r"&&|\|\|")
_END = re.compile(r";(?![;&])|&")
_END_OF_ARM = re.compile(r";;&?|;&")
_VARIABLE = re.compile(r"\w*")


def parse(text: str, first_line: int = 1) -> Block:
    parser = _Parser(text, first_line)
    script = parser.block()
    if not parser.at_end:
        raise parser.unexpected()
    return script


class _Parser(CommandScanner):
    def skip_commands(self) -> None:
        self.block()

    def unexpected(self) -> InputError:
        rest = self.text[self.position : self.position + 80].partition("\n")[0]
        cause = f"the shell does not expect {quoted(rest) if rest else 'the end'} here"
        return InputError(cause, "Check the script with bash -n", line=self.line)

    def block(self) -> Block:
        nodes = []
        self.skip_lines()
        while not _CLOSER.match(self.text, self.position):
            nodes.append(self._chain())
            self.match(_END)
            self.skip_lines()
        return Block(nodes)

    def _block_to(self, closer: str, opener: str, line: int) -> Block:
        block = self.block()
        self.close(closer, opener, line)
        return block

    def _chain(self) -> Node:
        line, node = self.line, self._pipeline()
        while join := self.match(_JOIN):
            self.skip_lines()
            right = self._pipeline()
            node = If(line, node, right, None) if join[0] == "&&" else If(line, node, None, right)
        return node

    def _pipeline(self) -> Node:
        nodes = [self._command()]
        while self.match(_PIPE):
            self.skip_lines()
            nodes.append(self._command())
        return nodes[0] if len(nodes) == 1 else Block(nodes, is_subshell=True)

    def _command(self) -> Node:
        self.skip_blanks()
        line, start = self.line, self.position
        if function := self.match(_FUNCTION):
            self.skip_lines()
            return Function(function[1] or function[2], self._command())
        opener = self.match(_OPENER)
        node = self._compound(opener[0], line) if opener and opener[0] else self.simple()
        if self.position == start:
            raise self.unexpected()
        self.redirects()
        return node

    def _compound(self, opener: str, line: int) -> Node:
        match opener:
            case "if":
                return self._if(line)
            case "for":
                return self._for(line)
            case "while" | "until":
                condition = self._block_to("do", opener, line)
                body = self._block_to("done", opener, line)
                return While(line, condition if opener == "while" else Not(condition), body)
            case "case":
                return self._case(line)
            case "!":
                return Not(self._pipeline())
            case "[[":
                return self.test(line)
            case "((":
                return self._let("))", line)
            case "(":
                return Block(self._block_to(")", opener, line).nodes, is_subshell=True)
        return self._block_to("}", opener, line)

    def _let(self, closer: str, line: int) -> Simple:
        expression = self.arithmetic(";") or [Text("1", True)]
        self.close(closer, "((", line)
        return Simple(line, [[Text("let", False)], expression])

    def _if(self, line: int) -> If:
        node = If(self.line, self._block_to("then", "if", line), self.block(), Block([]))
        if self.take("elif"):
            node.otherwise = self._if(line)
            return node
        if self.take("else"):
            node.otherwise = self.block()
        self.close("fi", "if", line)
        return node

    def _for(self, line: int) -> Node:
        self.skip_blanks()
        if self.take("(("):
            start, condition, step = (self._let(closer, line) for closer in (";", ";", "))"))
            return Block([start, While(line, condition, self._loop_body(line), step)])
        name = self.match(_VARIABLE)
        self.skip_lines()
        items: list[Word] = self._words() if self.take("in") else [[Parameter("@", True, line)]]
        return For(line, name[0] if name else "", items, self._loop_body(line))

    def _loop_body(self, line: int) -> Block:
        self.skip_blanks()
        self.take(";")
        self.skip_lines()
        self.close("do", "for", line)
        return self._block_to("done", "for", line)

    def _words(self) -> list[Word]:
        words = []
        self.skip_blanks()
        while word := self.word():
            words.append(word)
            self.skip_blanks()
        return words

    def _case(self, line: int) -> CaseStatement:
        self.skip_blanks()
        node = CaseStatement(line, self.word(), [])
        self.skip_lines()
        self.close("in", "case", line)
        self.skip_lines()
        while not self.take("esac"):
            if self.at_end:
                raise unclosed("case", "esac", line)
            self.take("(")
            patterns = self._words()
            while self.take("|"):
                patterns += self._words()
            if not self.take(")"):
                raise self.unexpected()
            node.arms.append((patterns, self.block()))
            self.match(_END_OF_ARM)
            self.skip_lines()
        return node
