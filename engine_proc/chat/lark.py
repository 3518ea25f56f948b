"""Builds the Lark grammar of a whole reply: free reasoning, and then an answer or tool calls.

llguidance's lexer is greedy, except that a lazy lexeme ends as soon as it matches. So free text is
written as an alternative to a lazy lexeme that ends in a marker, and the marker always wins.
"""

from dataclasses import dataclass
from functools import cache, cached_property

from engine_proc.chat.format import Markup, ReplyStart
from engine_proc.chat.lark_arguments import ANY_TEXT, ArgumentRules, Rules, literal
from engine_proc.chat.markup import escape, pattern
from engine_proc.protocol import Conversation
from engine_proc.text.grammar_server import ANSWER

_GAP = r"/\s{1,4}/?"


@dataclass
class ReplyGrammar:
    markup: Markup
    start: ReplyStart
    chat: Conversation
    constrains_answer: bool

    def lark(self) -> str:
        """Raises `RequestError` for a strict schema that the form cannot express."""
        layout, rules = self.markup.layout, self._rules
        body = rules.add(self._body())
        if self.start.is_thinking or self.start.may_think:
            thought = rules.lazy(f"/{ANY_TEXT}{escape(layout.end_think)}/")
            body_after = f"{thought} {literal(layout.between) or _GAP} {body}"
            opening = rules.lazy(f"/{pattern(layout.think)}/")
            body = body_after if self.start.is_thinking else f"{body} | {opening} {body_after}"
        # Forcing would spell a marker in the tokens of plain text, and not as its own token.
        return "\n".join(['%llguidance {"no_forcing": true}', f"start: {body}", *rules.lines])

    @cached_property
    def _rules(self) -> Rules:
        return Rules()

    def _body(self) -> str:
        layout, chat = self.markup.layout, self.chat
        if chat.must_call:
            return self._calls("")
        headers = [] if self.start.continues else [h for h in layout.answers if "$" not in h]
        header = f"({' | '.join(map(literal, headers))})" if headers else ""
        if self.constrains_answer:
            answer = f"{header} @{ANSWER}"
            return f"{answer} | {self._calls('')}" if chat.callable_tools else answer
        text = f"/{ANY_TEXT}/"
        if layout.answers:  # a message to the user may be followed by one that calls a tool
            ended = self._rules.lazy(f"/{ANY_TEXT}(?:{'|'.join(map(escape, layout.ends))})/")
            calls = self._rules.add(self._calls(""))
            return f"{header} ({text} | {ended} {literal(layout.between)} {calls}) | {calls}"
        return f"{text} | {self._calls('' if self.markup.form.is_bare else ANY_TEXT, free=True)}"

    def _calls(self, before: str, *, free: bool = False) -> str:
        """`free` calls begin where the model chooses, in any spelling that a reader would take."""
        form, rules, chat = self.markup.form, self._rules, self.chat
        firsts, laters = [], []
        for head in (head for head in form.heads if "$any" not in head):
            prefix, _, rest = head.partition("$name")
            named = rules.add(
                " | ".join(
                    f"{literal('$name' + rest, name=name)} {arguments}"
                    for name, arguments in self._arguments.items()
                )
            )
            if free:
                firsts.append(
                    f"{rules.lazy(f'/{before}{pattern(form.opening + prefix)}/')} {named}"
                )
            elif not firsts or form.layout:
                firsts.append(f"{literal(form.opening + prefix)} {named}")
            laters.append(f"{literal(form.separator + prefix)} {named}")
        tail = literal(form.tails[0])
        # If a call is forced, a model that was not trained on this format would never stop calling.
        repeats = chat.parallel_calls and (self.markup.is_native or not chat.must_call)
        more = f"({laters[0]} {tail})*" if repeats else ""
        closing = rf"/{escape(form.closing)}\s{{0,2}}/" if repeats else literal(form.closing)
        return f"({' | '.join(firsts)}) {tail} {more} {closing}"

    @cached_property
    def _arguments(self) -> dict[str, str]:
        """Each callable tool's rule. A tool that is neither strict nor forced takes anything."""
        chat, found = self.chat, {}
        strict, callable_tools = set(chat.strict_tools), set(chat.callable_tools)
        notation, rules = self.markup.form.arguments, self._rules
        anything = cache(lambda: rules.add(ArgumentRules(rules, None, False).arguments(notation)))
        for tool in (tool["function"] for tool in chat.tools):
            if (name := tool["name"]) not in callable_tools:
                continue
            if name in strict or chat.must_call or self.constrains_answer:
                builder = ArgumentRules(rules, tool.get("parameters", {}), name in strict)
                found[name] = rules.add(builder.arguments(notation))
            else:
                found[name] = anything()
        return found
