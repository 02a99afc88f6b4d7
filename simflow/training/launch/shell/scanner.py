"""Words of a shell script: quotes, parameters, arithmetic and substitutions."""

import re
from bisect import bisect_left

from simflow.errors import InputError
from simflow.training.launch.shell.state import Budget
from simflow.training.launch.shell.syntax import Arithmetic, Parameter, Substitution, Text, Word

WORD_END = " \t\n;&|<>()"
# Spaces after a backslash come from pasting; the author meant the line to go on.
_CONTINUATION = re.compile(r"\\[ \t]*\n")
_BLANKS = re.compile(r"(?:[ \t]++|\\[ \t]*+\n|#[^\n]*+)*+")
_PLAIN = re.compile(r"""[^\s;&|<>()\\$`"'\[\]{}]+|.""", re.DOTALL)
_NAME = re.compile(r"[A-Za-z_]\w*|[\d@*#?$!-]", re.ASCII)
_BRACED = re.compile(r"([#!](?=[\w@*]))?(\w+|[@*#?$!-])?", re.ASCII)
_OPERATOR = re.compile(r":?[-=+?]|##?|%%?|//?|\^\^?|,,?|:|")
_SINGLE_QUOTED = re.compile(r"'([^']*+)'")
_ESCAPED_QUOTED = re.compile(r"'((?:[^'\\]|\\.)*+)'", re.DOTALL)
_BACKQUOTED = re.compile(r"`(?:[^`\\]|\\.)*+`", re.DOTALL)


class Scanner:
    def __init__(self, text: str, first_line: int = 1) -> None:
        self.text, self.position, self._first_line = text, 0, first_line
        self._budget = Budget()
        self._line_ends = [found.start() for found in re.finditer("\n", text)]

    @property
    def line(self) -> int:
        return self._first_line + bisect_left(self._line_ends, self.position)

    @property
    def at_end(self) -> bool:
        return self.position >= len(self.text)

    def sees(self, start: str | tuple[str, ...]) -> bool:
        return self.text.startswith(start, self.position)

    def take(self, start: str) -> bool:
        if seen := self.sees(start):
            self.position += len(start)
        return seen

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        self._budget.spend()
        if found := pattern.match(self.text, self.position):
            self.position = found.end()
        return found

    def skip_blanks(self) -> None:
        self.match(_BLANKS)

    def close(self, closer: str, opener: str, line: int) -> None:
        if not self.take(closer):
            raise unclosed(opener, closer, line)

    def skip_commands(self) -> None:
        """Pass the commands of a substitution, up to its closing parenthesis."""
        raise NotImplementedError

    def word(self, ends: str = WORD_END, quoted: bool = False, has_quotes: bool = True) -> Word:
        parts: Word = []
        while not self.at_end and (character := self.text[self.position]) not in ends:
            line = self.line
            if character == "\\":
                parts += self._escape(quoted, ends)
            elif character == "$":
                parts += self._dollar(quoted)
            elif character == "`":
                self._enclosed(_BACKQUOTED, "`")
                parts.append(Substitution(line))
            elif character == "'" and not quoted:
                parts.append(Text(self._enclosed(_SINGLE_QUOTED, "'")[1], True))
            elif has_quotes and self.take('"'):
                parts += self.word('"', quoted=True) or [Text("", True)]
                self.close('"', '"', line)
            elif found := self.match(_PLAIN):
                parts.append(Text(found[0], quoted))
        return parts

    def arithmetic(self, ends: str = "") -> Word:
        """An expression, up to a parenthesis that it did not open or one of `ends`."""
        line, parts = self.line, self.word("()" + ends, quoted=True)
        while self.take("("):
            parts += [Text("(", True), *self.arithmetic(), Text(")", True)]
            self.close(")", "(", line)
            parts += self.word("()" + ends, quoted=True)
        return parts

    def _enclosed(self, pattern: re.Pattern[str], quote: str) -> re.Match[str]:
        if found := self.match(pattern):
            return found
        raise unclosed(quote, quote, self.line)

    def _escape(self, quoted: bool, ends: str) -> Word:
        if self.match(_CONTINUATION):
            return []
        escaped = self.text[self.position + 1 : self.position + 2]
        self.position += 2
        keeps_backslash = quoted and escaped not in "$`\\" + ends
        return [Text("\\" * keeps_backslash + escaped, True)]

    def _dollar(self, quoted: bool) -> Word:
        line = self.line
        self.position += 1
        if self.take("(("):
            expression = self.arithmetic()
            self.close("))", "$((", line)
            return [Arithmetic(expression, line)]
        if self.take("["):
            expression = self.word("]", quoted=True)
            self.close("]", "$[", line)
            return [Arithmetic(expression, line)]
        if self.take("("):
            self.skip_commands()
            self.close(")", "$(", line)
            return [Substitution(line)]
        if self.take("{"):
            return [self._braced(quoted, line)]
        if not quoted and self.sees("'"):
            text = self._enclosed(_ESCAPED_QUOTED, "'")[1]
            return [Text(text.replace("\\n", "\n").replace("\\t", "\t"), True)]
        name = self.match(_NAME)
        return [Parameter(name[0], quoted, line) if name else Text("$", quoted)]

    def _braced(self, quoted: bool, line: int) -> Parameter:
        head = self.match(_BRACED)
        assert head is not None
        parameter = Parameter(head[2] or "", quoted, line, head[1] or "")
        if self.take("["):
            parameter.subscript = self.word("]", quoted=True)
            self.close("]", "[", line)
        operator = self.match(_OPERATOR)
        parameter.operator = operator[0] if operator else ""
        is_default = parameter.operator.endswith(("-", "=", "+", "?"))
        parameter.argument = self.word("}", quoted and is_default)
        self.close("}", "${", line)
        return parameter


def unclosed(opener: str, closer: str, line: int) -> InputError:
    return InputError(f"this {opener} is never closed", f"Add the missing {closer}", line=line)
