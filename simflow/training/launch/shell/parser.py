"""Parses a shell script into its tree, by recursive descent.

The parser's methods go from lists and compound commands, through simple commands, to words.
"""

import re
from bisect import bisect_left

from simflow.errors import InputError, quoted
from simflow.training.launch.shell.state import Budget
from simflow.training.launch.shell.syntax import (
    Arithmetic,
    Assignment,
    Block,
    CaseStatement,
    For,
    Function,
    If,
    Node,
    Not,
    Parameter,
    Pipe,
    Redirect,
    Redirected,
    Simple,
    Substitution,
    Text,
    While,
    Word,
)

_WORD_END = " \t\n;&|<>()"
# Spaces after a backslash come from pasting; the author meant the line to go on.
_CONTINUATION = re.compile(r"\\[ \t]*\n")
_BLANKS = re.compile(r"(?:[ \t]++|\\[ \t]*+\n|#[^\n]*+)*+")
_PLAIN = re.compile(r"""[^\s;&|<>()\\$`"'\[\]{}]+|.""", re.DOTALL)
_CHARACTER = re.compile(r".", re.DOTALL)
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_ESCAPED = {"n": "\n", "t": "\t", "\\": "\\", "'": "'", '"': '"'}
_NAME = re.compile(r"[A-Za-z_]\w*|[\d@*#?$!-]", re.ASCII)
_BRACED = re.compile(r"([#!](?=[\w@*]))?(\w+|[@*#?$!-])?", re.ASCII)
_OPERATOR = re.compile(r":?[-=+?]|##?|%%?|//?|\^\^?|,,?|:|")
_SINGLE_QUOTED = re.compile(r"'([^']*+)'")
_ESCAPED_QUOTED = re.compile(r"'((?:[^'\\]|\\.)*+)'", re.DOTALL)
_BACKQUOTED = re.compile(r"`(?:[^`\\]|\\.)*+`", re.DOTALL)

DECLARATIONS = ("export", "declare", "typeset", "local", "readonly")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*+)(?:\[([^\]\n]{0,200}+)\])?(\+?)=", re.ASCII)
_KEY = re.compile(r"\[([^\]\n]{0,200}+)\]=")
_REDIRECT = re.compile(r"(\d{0,3})(<<<|<<-?|&>>?|>>|[<>]&|>\||[<>])(?!\()")
_PROCESS = re.compile(r"[<>]\(")
_TEST_OPERATOR = re.compile(r"&&|\|\||[()<>|;&]")
_LINE = re.compile(r"([^\n]*)\n?")

_ALONE = r"(?=[\s;&|<>()]|\Z)"
_OPENER = re.compile(rf"(?:if|for|while|until|case|\{{|\[\[|!){_ALONE}|\(\(?|")
_CLOSER = re.compile(rf"(?:then|elif|else|fi|do|done|esac|\}}){_ALONE}|\)|;;|;&|\Z")
_FUNCTION = re.compile(r"function[ \t]+([\w:.-]++)(?:[ \t]*\(\))?|([\w:.-]++)[ \t]*\([ \t]*\)")
_PIPE = re.compile(r"\|(?!\|)&?")
_JOIN = re.compile(r"&&|\|\|")
_END = re.compile(r";(?![;&])|&")
_END_OF_ARM = re.compile(r";;&?|;&")
_BEFORE_FLAG = re.compile(r"\n(?:\s|\\\n|#[^\n]*+)*+(?=--[a-z])")
_VARIABLE = re.compile(r"\w*")


def parse(text: str, first_line: int = 1, joins_flags: bool = False) -> Block:
    """With `joins_flags`, a line that starts with a `--flag` goes on with the command above it."""
    parser = _Parser(text, first_line, joins_flags)
    script = parser.block()
    if not parser.at_end:
        raise parser.unexpected()
    return script


def literal(word: Word) -> str:
    """The word without its expansions."""
    return "".join(part.text for part in word if isinstance(part, Text))


def _unclosed(opener: str, closer: str, line: int) -> InputError:
    return InputError(f"this {opener} is never closed", f"Add the missing {closer}", line=line)


class _Parser:
    def __init__(self, text: str, first_line: int = 1, joins_flags: bool = False) -> None:
        self._joins_flags = joins_flags
        self.text, self.position, self._first_line = text, 0, first_line
        self._budget = Budget()
        self._open_documents: list[Redirect] = []
        self._line_ends = [found.start() for found in re.finditer("\n", text)]

    @property
    def line(self) -> int:
        return self._first_line + bisect_left(self._line_ends, self.position)

    @property
    def at_end(self) -> bool:
        return self.position >= len(self.text)

    def _sees(self, start: str | tuple[str, ...]) -> bool:
        return self.text.startswith(start, self.position)

    def _take(self, start: str) -> bool:
        if seen := self._sees(start):
            self.position += len(start)
        return seen

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        self._budget.spend()
        if found := pattern.match(self.text, self.position):
            self.position = found.end()
        return found

    def _skip_blanks(self) -> None:
        self._match(_BLANKS)

    def _close(self, closer: str, opener: str, line: int) -> None:
        if not self._take(closer):
            raise _unclosed(opener, closer, line)

    def _skip_lines(self) -> None:
        self._skip_blanks()
        while self._take("\n"):
            documents, self._open_documents = self._open_documents, []
            for document in documents:
                self._read_document(document)
            self._skip_blanks()

    def unexpected(self) -> InputError:
        rest = self.text[self.position : self.position + 80].partition("\n")[0]
        cause = f"the shell does not expect {quoted(rest) if rest else 'the end'} here"
        return InputError(cause, "Check the script with bash -n", line=self.line)

    def block(self) -> Block:
        nodes = []
        self._skip_lines()
        while not _CLOSER.match(self.text, self.position):
            node, end = self._chain(), self._match(_END)
            nodes.append(Block([node], is_subshell=True) if end and end[0] == "&" else node)
            self._skip_lines()
        return Block(nodes)

    def _block_to(self, closer: str, opener: str, line: int) -> Block:
        block = self.block()
        self._close(closer, opener, line)
        return block

    def _chain(self) -> Node:
        line, node = self.line, self._pipeline()
        while join := self._match(_JOIN):
            self._skip_lines()
            right = self._pipeline()
            node = If(line, node, right, None) if join[0] == "&&" else If(line, node, None, right)
        return node

    def _pipeline(self) -> Node:
        nodes = [self._command()]
        while self._match(_PIPE):
            self._skip_lines()
            nodes.append(self._command())
        return nodes[0] if len(nodes) == 1 else Pipe(nodes)

    def _command(self) -> Node:
        self._skip_blanks()
        line, start = self.line, self.position
        if function := self._match(_FUNCTION):
            self._skip_lines()
            return Function(function[1] or function[2], self._command())
        opener = self._match(_OPENER)
        node = self._compound(opener[0], line) if opener and opener[0] else self._simple()
        if self.position == start:
            raise self.unexpected()
        redirects = self._redirects()
        return Redirected(line, node, redirects) if redirects else node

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
                return self._test(line)
            case "((":
                return self._let("))", line)
            case "(":
                return Block(self._block_to(")", opener, line).nodes, is_subshell=True)
        return self._block_to("}", opener, line)

    def _let(self, closer: str, line: int) -> Simple:
        expression = self._arithmetic(";") or [Text("1", True)]
        self._close(closer, "((", line)
        return Simple(line, [[Text("let", False)], expression])

    def _if(self, line: int) -> If:
        node = If(self.line, self._block_to("then", "if", line), self.block(), Block([]))
        if self._take("elif"):
            node.otherwise = self._if(line)
            return node
        if self._take("else"):
            node.otherwise = self.block()
        self._close("fi", "if", line)
        return node

    def _for(self, line: int) -> Node:
        self._skip_blanks()
        if self._take("(("):
            start, condition, update = (self._let(closer, line) for closer in (";", ";", "))"))
            return Block([start, While(line, condition, self._loop_body(line), update)])
        name = self._match(_VARIABLE)
        self._skip_lines()
        items: list[Word] = self._words() if self._take("in") else [[Parameter("@", True, line)]]
        return For(line, name[0] if name else "", items, self._loop_body(line))

    def _loop_body(self, line: int) -> Block:
        self._skip_blanks()
        self._take(";")
        self._skip_lines()
        self._close("do", "for", line)
        return self._block_to("done", "for", line)

    def _words(self) -> list[Word]:
        words = []
        self._skip_blanks()
        while word := self.word():
            words.append(word)
            self._skip_blanks()
        return words

    def _case(self, line: int) -> CaseStatement:
        self._skip_blanks()
        node, ends = CaseStatement(line, self.word(), []), []
        self._skip_lines()
        self._close("in", "case", line)
        self._skip_lines()
        while not self._take("esac"):
            if self.at_end:
                raise _unclosed("case", "esac", line)
            self._take("(")
            patterns = self._words()
            while self._take("|"):
                patterns += self._words()
            if not self._take(")"):
                raise self.unexpected()
            node.arms.append((patterns, self.block()))
            ends.append(self._match(_END_OF_ARM))
            self._skip_lines()
        # `;&` goes on into the next arm's body, and `;;&` goes on to test the later arms.
        for index in reversed(range(len(ends) - 1)):
            if (end := ends[index]) and end[0] != ";;":
                (patterns, body), later = node.arms[index], node.arms[index + 1 :]
                self._budget.spend(len(later) // 16)
                rest = later[0][1] if end[0] == ";&" else CaseStatement(line, node.subject, later)
                node.arms[index] = patterns, Block([body, rest])
        return node

    def _simple(self) -> Simple:
        command = Simple(self.line)
        while True:
            command.redirects += self._redirects()
            takes_assignments = not command.words or literal(command.words[0]) in DECLARATIONS
            if takes_assignments and (found := self._match(_ASSIGNMENT)):
                command.assignments.append(self._assignment(found))
            elif word := self._argument():
                command.words.append(word)
            elif self._joins_flags and not self._open_documents and self._match(_BEFORE_FLAG):
                command.is_rejoined = True
            else:
                command.last_line = self.line
                return command

    def _redirects(self) -> list[Redirect]:
        redirects = []
        self._skip_blanks()
        while found := self._match(_REDIRECT):
            self._skip_blanks()
            redirects.append(Redirect(found[2], self._argument(), self.line, found[1]))
            if found[2] in ("<<", "<<-"):
                self._open_documents.append(redirects[-1])
            self._skip_blanks()
        return redirects

    def _test(self, line: int) -> Simple:
        """What follows `[[`, where operators are words."""
        command = Simple(line, [[Text("[[", False)]])
        self._skip_lines()
        while not self._take("]]"):
            if self.at_end:
                raise _unclosed("[[", "]]", line)
            operator = self._match(_TEST_OPERATOR)
            command.words.append([Text(operator[0], False)] if operator else self.word())
            self._skip_lines()
        return command

    def _argument(self) -> Word:
        line = self.line
        if not self._match(_PROCESS):
            return self.word()
        self.block()
        self._close(")", "(", line)
        return [Substitution(line)]

    def _assignment(self, head: re.Match[str]) -> Assignment:
        line = self.line
        assignment = Assignment(head[1], self._inner(head[2]), bool(head[3]), [])
        if not self._take("("):
            assignment.value = self.word()
            return assignment
        assignment.items = []
        self._skip_lines()
        while not self.at_end and not self._sees(tuple(_WORD_END)):
            key = self._match(_KEY)
            assignment.items.append((self._inner(key[1] if key else None), self.word()))
            self._skip_lines()
        self._close(")", "(", line)
        return assignment

    def _inner(self, text: str | None) -> Word | None:
        return None if text is None else _Parser(text, self.line).word("")

    def _read_document(self, document: Redirect) -> None:
        delimiter, lines = literal(document.word), []
        is_literal = any(isinstance(part, Text) and part.quoted for part in document.word)
        document.line = self.line
        while not self.at_end and (found := self._match(_LINE)) and found[1].strip() != delimiter:
            lines.append(found[0])
        body = "".join(lines)
        document.word = (
            [Text(body, True)]
            if is_literal
            else _Parser(body, document.line).word("", quoted=True, has_quotes=False)
        )

    def word(self, ends: str = _WORD_END, quoted: bool = False, has_quotes: bool = True) -> Word:
        parts: Word = []
        while not self.at_end and (character := self.text[self.position]) not in ends:
            line = self.line
            if character == "\\":
                parts += self._escape(quoted, ends)
            elif character == "$":
                parts += self._dollar(quoted)
            elif character == "`":
                parts.append(Substitution(line, body=self._backquoted(), quoted=quoted))
            elif character == "'" and not quoted:
                parts.append(Text(self._enclosed(_SINGLE_QUOTED, "'")[1], True))
            elif has_quotes and self._take('"'):
                parts += self.word('"', quoted=True) or [Text("", True)]
                self._close('"', '"', line)
            elif found := self._match(_CHARACTER if "/" in ends else _PLAIN):
                parts.append(Text(found[0], quoted))
        return parts

    def _backquoted(self) -> Node | None:
        line, text = self.line, self._enclosed(_BACKQUOTED, "`")[0][1:-1]
        try:
            return parse(re.sub(r"\\([$`\\])", r"\1", text), line)
        except InputError:  # Bash too goes on.
            return None

    def _arithmetic(self, ends: str = "") -> Word:
        """An expression, up to a parenthesis that it did not open or one of `ends`."""
        line, parts = self.line, self.word("()" + ends, quoted=True)
        while self._take("("):
            parts += [Text("(", True), *self._arithmetic(), Text(")", True)]
            self._close(")", "(", line)
            parts += self.word("()" + ends, quoted=True)
        return parts

    def _enclosed(self, pattern: re.Pattern[str], quote: str) -> re.Match[str]:
        if found := self._match(pattern):
            return found
        raise _unclosed(quote, quote, self.line)

    def _escape(self, quoted: bool, ends: str) -> Word:
        if self._match(_CONTINUATION):
            return []
        escaped = self.text[self.position + 1 : self.position + 2]
        self.position += 2
        keeps_backslash = quoted and escaped not in "$`\\" + ends
        return [Text("\\" * keeps_backslash + escaped, True)]

    def _dollar(self, quoted: bool) -> Word:
        line = self.line
        self.position += 1
        if self._take("(("):
            expression = self._arithmetic()
            self._close("))", "$((", line)
            return [Arithmetic(expression, line)]
        if self._take("["):
            expression = self.word("]", quoted=True)
            self._close("]", "$[", line)
            return [Arithmetic(expression, line)]
        if self._take("("):
            return [Substitution(line, body=self._block_to(")", "$(", line), quoted=quoted)]
        if self._take("{"):
            return [self._braced(quoted, line)]
        if not quoted and self._sees("'"):
            text = self._enclosed(_ESCAPED_QUOTED, "'")[1]
            if not set(_ESCAPE.findall(text)) <= _ESCAPED.keys():
                return [Substitution(line, "an escape in $'...'")]
            return [Text(_ESCAPE.sub(lambda found: _ESCAPED[found[1]], text), True)]
        if not quoted and self._sees('"'):
            return []
        name = self._match(_NAME)
        return [Parameter(name[0], quoted, line) if name else Text("$", quoted)]

    def _braced(self, quoted: bool, line: int) -> Parameter:
        head = self._match(_BRACED)
        assert head is not None
        parameter = Parameter(head[2] or "", quoted, line, head[1] or "")
        if self._take("["):
            parameter.subscript = self.word("]", quoted=True)
            self._close("]", "[", line)
        operator = self._match(_OPERATOR)
        parameter.operator = operator[0] if operator else ""
        is_default = parameter.operator.endswith(("-", "=", "+", "?"))
        parameter.argument = self.word(
            "/}" if "/" in parameter.operator else "}", quoted and is_default
        )
        if self._take("/"):
            parameter.replacement = self.word("}")
        self._close("}", "${", line)
        return parameter
