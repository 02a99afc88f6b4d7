"""Simple commands: assignments, words, redirections and here-documents."""

import re

from simflow.training.launch.shell.scanner import WORD_END, Scanner, unclosed
from simflow.training.launch.shell.syntax import (
    Assignment,
    Redirect,
    Simple,
    Substitution,
    Text,
    Word,
)

DECLARATIONS = ("export", "declare", "typeset", "local", "readonly")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*+)(?:\[([^\]\n]{0,200}+)\])?(\+?)=", re.ASCII)
_KEY = re.compile(r"\[([^\]\n]{0,200}+)\]=")
_REDIRECT = re.compile(r"\d{0,3}(<<<|<<-?|&>>?|>>|[<>]&|>\||[<>])(?!\()")
_PROCESS = re.compile(r"[<>]\(")
_TEST_OPERATOR = re.compile(r"&&|\|\||[()<>|;&]")
_LINE = re.compile(r"([^\n]*)\n?")


class CommandScanner(Scanner):
    def __init__(self, text: str, first_line: int = 1) -> None:
        super().__init__(text, first_line)
        self._open_documents: list[Redirect] = []

    def skip_lines(self) -> None:
        self.skip_blanks()
        while self.take("\n"):
            documents, self._open_documents = self._open_documents, []
            for document in documents:
                self._read_document(document)
            self.skip_blanks()

    def simple(self) -> Simple:
        command = Simple(self.line)
        while True:
            command.redirects += self.redirects()
            takes_assignments = not command.words or literal(command.words[0]) in DECLARATIONS
            if takes_assignments and (found := self.match(_ASSIGNMENT)):
                command.assignments.append(self._assignment(found))
            elif word := self._argument():
                command.words.append(word)
            else:
                return command

    def redirects(self) -> list[Redirect]:
        redirects = []
        self.skip_blanks()
        while found := self.match(_REDIRECT):
            self.skip_blanks()
            redirects.append(Redirect(found[1], self._argument(), self.line))
            if found[1] in ("<<", "<<-"):
                self._open_documents.append(redirects[-1])
            self.skip_blanks()
        return redirects

    def test(self, line: int) -> Simple:
        """What follows `[[`, where operators are words."""
        command = Simple(line, [[Text("[[", False)]])
        self.skip_lines()
        while not self.take("]]"):
            if self.at_end:
                raise unclosed("[[", "]]", line)
            operator = self.match(_TEST_OPERATOR)
            command.words.append([Text(operator[0], False)] if operator else self.word())
            self.skip_lines()
        return command

    def _argument(self) -> Word:
        line = self.line
        if not self.match(_PROCESS):
            return self.word()
        self.skip_commands()
        self.close(")", "(", line)
        return [Substitution(line)]

    def _assignment(self, head: re.Match[str]) -> Assignment:
        line = self.line
        assignment = Assignment(head[1], self._inner(head[2]), bool(head[3]), [])
        if not self.take("("):
            assignment.value = self.word()
            return assignment
        assignment.items = []
        self.skip_lines()
        while not self.at_end and not self.sees(tuple(WORD_END)):
            key = self.match(_KEY)
            assignment.items.append((self._inner(key[1] if key else None), self.word()))
            self.skip_lines()
        self.close(")", "(", line)
        return assignment

    def _inner(self, text: str | None) -> Word | None:
        return None if text is None else type(self)(text, self.line).word("")

    def _read_document(self, document: Redirect) -> None:
        delimiter, lines = literal(document.word), []
        is_literal = any(isinstance(part, Text) and part.quoted for part in document.word)
        document.line = self.line
        while not self.at_end and (found := self.match(_LINE)) and found[1].strip() != delimiter:
            lines.append(found[0])
        body = "".join(lines)
        document.word = (
            [Text(body, True)]
            if is_literal
            else type(self)(body, document.line).word("", quoted=True, has_quotes=False)
        )


def literal(word: Word) -> str:
    """The word without its expansions."""
    return "".join(part.text for part in word if isinstance(part, Text))
