"""A short chat template for each form of tool call, with two calls as its model would write them."""

from tests.helpers import tiny

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Look it up.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "maxLength": 4}, "hot": {"type": "boolean"}},
            "required": ["city", "hot"],
            "additionalProperties": False,
        },
    },
}
ARGUMENTS = [{"city": "12", "hot": True}, {"city": 'é"}', "hot": False}]
_FIRST = '{"city": "12", "hot": true}'
_SECOND = '{"city": "é\\"}", "hot": false}'


def template(call):
    """`call` writes the function `f`."""
    return (
        "{% if tools %}{% for tool in tools %}{{ tool.function.name }}{% endfor %}{% endif %}"
        "{% for m in messages %}<|start|>{{ m.content }}"
        "{% for call in m.tool_calls or [] %}{% set f = call.function %}" + call + "{% endfor %}"
        "<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|start|>{% if enable_thinking %}Hm.{% endif %}{% endif %}"
    )


def _xml(city, hot):
    return (
        f"<tool_call>\n<function=weather>\n<parameter=city>\n{city}\n</parameter>\n"
        f"<parameter=hot>\n{hot}\n</parameter>\n</function>\n</tool_call>"
    )


FORMS = {
    "hermes": (
        template("<tool_call>\n{{ f | tojson }}\n</tool_call>"),
        f'<tool_call>\n{{"name": "weather", "arguments": {_FIRST}}}\n</tool_call>\n'
        f'<tool_call>\n{{"name": "weather", "arguments": {_SECOND}}}\n</tool_call>',
    ),
    "xml": (
        template(
            "<tool_call>\n<function={{ f.name }}>\n{% for key, value in f.arguments.items() %}"
            "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
        ),
        _xml("12", "True") + "\n" + _xml('é"}', "false"),
    ),
    "llama": (
        template('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'),
        f'<|python_tag|>{{"name": "weather", "parameters": {_FIRST}}}; '
        f'{{"name": "weather", "parameters": {_SECOND}}}',
    ),
    "mistral list": (
        template("[TOOL_CALLS] [{{ f | tojson }}]"),
        f'[TOOL_CALLS] [{{"name": "weather", "arguments": {_FIRST}}}, '
        f'{{"name": "weather", "arguments": {_SECOND}, "id": "abcdefghi"}}]',
    ),
    "mistral args": (
        template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
        f"[TOOL_CALLS]weather[ARGS]{_FIRST}[TOOL_CALLS]weather[CALL_ID]abcdefghi[ARGS]{_SECOND}",
    ),
    "granite": (
        "{% if tools %}Respond with <|tool_call|> followed by a JSON list.{% endif %}" + template(""),
        f'<tool_call>[{{"arguments": {_FIRST}, "name": "weather"}}, '
        f'{{"arguments": {_SECOND}, "name": "weather"}}]',
    ),
}


def write(folder, form="hermes", **changes):
    """A tiny model with that form's template, in which some of the markers are control tokens."""
    from tokenizers import Tokenizer

    tiny.write(folder, **changes)
    (folder / "chat_template.jinja").write_text(FORMS[form][0])
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<|python_tag|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
